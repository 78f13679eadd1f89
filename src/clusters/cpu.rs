//! The sinks of `dbscan` on the CPU.

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::Cores;
use super::forest::{Forest, NONE};
use crate::cells::Cells;
use crate::cpu::atomic_u32;
use crate::points::is_finite;
use crate::torch::{TensorExt, empty};
use crate::walk::cpu::{Coordinate, HostWalk};
use crate::walk::records::{index_of, point_of};
use crate::walk::{Exclude, Space, Walk};

pub(super) fn label<T: Coordinate>(
    walk: &Walk<Cells, impl Space>,
    cores: &Cores,
    labels: &mut Tensor,
) -> Result<()> {
    let halved = walk.excluding(Exclude::Mirrors);
    label_with::<T>(
        [&HostWalk::new(walk)?, &HostWalk::new(&halved)?],
        cores,
        labels.as_mut_slice()?,
    )
}

fn label_with<T: Coordinate>(
    [walk, halved]: [&HostWalk<T>; 2],
    cores: &Cores,
    labels: &mut [u32],
) -> Result<()> {
    let records = &walk.records.records[..walk.count];
    let counts: Option<&[u32]> = cores.counts.as_ref().map(TensorExt::as_slice).transpose()?;
    let mut scratch = empty(&[2, walk.count], Kind::Int, Device::Cpu)?;
    let (parents, numbers) = scratch.as_mut_slice::<u32>()?.split_at_mut(walk.count);
    for ((slot, parent), record) in (0..).zip(&mut *parents).zip(records) {
        let is_core = match counts {
            Some(counts) => counts[index_of(record) as usize] >= cores.min_points,
            None => is_finite(point_of(record)),
        };
        *parent = if is_core { slot } else { NONE };
    }

    let forest = Forest(atomic_u32(parents));
    halved.for_each(|query, finder, ()| {
        let own = query.position as u32;
        if forest.parent(own) != NONE {
            finder.visit(query, |_, slots| {
                let is_apart =
                    |&slot: &u32| ![NONE, forest.parent(own)].contains(&forest.parent(slot));
                slots.iter().copied().filter(is_apart).for_each(|slot| forest.unite(own, slot));
                true
            });
        }
    });

    // A parent comes before its child, so one pass finds the roots, and another numbers them.
    for (slot, record) in records.iter().enumerate() {
        parents[slot] = parents.get(parents[slot] as usize).copied().unwrap_or(NONE);
        labels[index_of(record) as usize] = parents[slot];
    }
    numbers.fill(NONE);
    let mut clusters = 0;
    for label in labels.iter_mut().filter(|label| **label != NONE) {
        let number = &mut numbers[*label as usize];
        if *number == NONE {
            (*number, clusters) = (clusters, clusters + 1);
        }
        *label = *number;
    }
    if cores.min_points == 1 {
        return Ok(());
    }

    let (labels, cluster_of) =
        (atomic_u32(labels), |slot: u32| numbers.get(parents[slot as usize] as usize));
    walk.for_each(|query, finder, ()| {
        if parents[query.position] == NONE {
            finder.visit(query, |_, slots| {
                let lowest = slots.iter().filter_map(|&slot| cluster_of(slot)).min();
                labels[query.index]
                    .fetch_min(*lowest.unwrap_or(&NONE), std::sync::atomic::Ordering::Relaxed);
                true
            });
        }
    });
    Ok(())
}
