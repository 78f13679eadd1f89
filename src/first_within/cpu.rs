//! One pass: each task collects its queries' pairs, which are then copied out in order.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use anyhow::Result;
use tch::Tensor;

use super::Job;
use crate::cpu::{Workers, make_room};
use crate::points::is_finite;
use crate::search::cpu::{Coordinate, Query, Run, Scanner, Test};
use crate::search::records::{index_of, point_of};
use crate::search::{Metric, Source};
use crate::torch::TensorExt;

const TASK: usize = 64;

/// One thread's scratch.
#[derive(Default)]
struct Scratch {
    scanner: Scanner,
    runs: Vec<Run>,
    /// The neighbours of the latest query.
    row: Vec<u32>,
}

pub(super) fn search<T: Coordinate>(job: &Job) -> Result<Tensor> {
    let Job { most, skip_same_index, limit: pair_limit, .. } = *job;
    let (records, source) = (job.cells.records().on_cpu::<T>()?, job.cells.on_cpu::<T>(job.ball)?);
    let (queries, count) = (job.queries.head.on_cpu::<T>()?, job.queries.head.count);
    let (tails, query_tails): (&[T], &[T]) =
        (job.points.tail.as_slice()?, job.queries.tail.as_slice()?);
    let (width, limit) = (job.points.tail_width(), T::of(job.ball.limit));

    let find_row = |index: usize, Scratch { scanner, runs, row }: &mut Scratch| {
        row.clear();
        let query = Query::new(queries.point(index), queries.item(index), index);
        if !is_finite(query.point) {
            return;
        }
        runs.clear();
        source.list(&query, runs);
        let test = Test { centre: query.point, limit, metric: Metric::L2 };
        let hits = scanner.scan::<T, true>(&records, runs, test);
        make_room(row, hits);
        row.extend(scanner.hits[..hits].iter().filter_map(|&slot| {
            let record = &records.records[slot as usize];
            let other = index_of(record) as usize;
            let mut squared = Metric::L2.measure(point_of(record), query.point);
            let mut tail =
                tails[other * width..][..width].iter().zip(&query_tails[index * width..]);
            let is_neighbor =
                records.items.get(slot as usize).is_none_or(|&item| item == query.item)
                    && !(skip_same_index && other == index)
                    && tail.all(|(&a, &b)| {
                        squared = squared + (a - b) * (a - b);
                        squared <= limit
                    });
            is_neighbor.then_some(other as u32)
        }));
        if row.len() > most {
            row.select_nth_unstable(most);
            row.truncate(most);
        }
    };
    pair_limit.check_sample((count * most) as u64, |random| {
        let mut scratch = Scratch::default();
        find_row(random as usize % count, &mut scratch);
        (count * scratch.row.len()) as u64
    })?;

    let workers = Workers::new(count > 2 * TASK)?;
    let (mut found, so_far) =
        (vec![Vec::<[u32; 2]>::new(); count.div_ceil(TASK)], AtomicU64::new(0));
    workers.for_each(found.iter_mut().enumerate(), |(task, pairs)| {
        let mut scratch = Scratch::default();
        for index in task * TASK..count.min((task + 1) * TASK) {
            if so_far.load(Relaxed) > pair_limit.most {
                return;
            }
            find_row(index, &mut scratch);
            let row = &mut scratch.row;
            row.sort_unstable();
            make_room(pairs, row.len());
            pairs.extend(row.iter().map(|&other| [index as u32, other]));
            so_far.fetch_add(row.len() as u64, Relaxed);
        }
    });

    let total = so_far.into_inner();
    let mut result = job.result(total)?;
    let (of_queries, of_points) = result.as_mut_slice::<i64>()?.split_at_mut(total as usize);
    for (pair, (query, point)) in found.iter().flatten().zip(of_queries.iter_mut().zip(of_points)) {
        [*query, *point] = pair.map(i64::from);
    }
    Ok(result)
}
