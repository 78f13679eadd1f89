//! The inner loop for a query on its own: testing runs of slots, a group at a time.

use super::Run;
use crate::cpu::{Vectors, make_room, set_lanes, with_vectors};
use crate::points::Real;
use crate::walk::Metric;
use crate::walk::records::{GROUP, HostRecords, Record};

#[inline(always)]
pub fn group_at<T>(records: &[Record<T>], first: u32) -> &[Record<T>; GROUP as usize] {
    records[first as usize..].first_chunk().expect("spare records")
}

/// What differs between the float types in a search.
pub trait Coordinate: Real {
    /// Orders by measure, and then by index.
    type Key: Ord + Copy;
    fn key(measure: Self, index: u32) -> Self::Key;
    fn of_key(key: Self::Key) -> (Self, u32);
}

macro_rules! coordinate {
    ($float:ty, $key:ty) => {
        impl Coordinate for $float {
            type Key = $key;

            // A measure is never negative, so its bits are in its own order.
            #[inline(always)]
            fn key(measure: Self, index: u32) -> $key {
                <$key>::from(measure.to_bits()) << 32 | <$key>::from(index)
            }

            #[inline(always)]
            fn of_key(key: $key) -> (Self, u32) {
                (Self::from_bits((key >> 32) as _), key as u32)
            }
        }
    };
}

coordinate!(f32, u64);
coordinate!(f64, u128);

#[derive(Clone, Copy)]
pub struct Test<T> {
    pub centre: [T; 3],
    pub limit: T,
    pub metric: Metric,
}

impl<T: Real> Test<T> {
    /// A bit for each of `N` offsets from the centre whose measure is at most the limit.
    #[inline(always)]
    pub fn hits<const N: usize>(self, vectors: Vectors, offset: impl Fn(usize) -> [T; 3]) -> u32 {
        let mut measures = [T::zero(); N];
        for (lane, measure) in measures.iter_mut().enumerate() {
            *measure = self.metric.of_offset(offset(lane));
        }
        vectors.at_most(&measures, self.limit)
    }

    /// Runs `work` with the widest vectors. Each metric gets a copy of its own, with no branch.
    #[inline(always)]
    pub fn specialized<R>(self, mut work: impl FnMut(Vectors, Self) -> R) -> R {
        with_vectors(
            #[inline(always)]
            |vectors| match self.metric {
                Metric::L1 => work(vectors, Self { metric: Metric::L1, ..self }),
                Metric::L2 => work(vectors, Self { metric: Metric::L2, ..self }),
                Metric::Linf => work(vectors, Self { metric: Metric::Linf, ..self }),
            },
        )
    }
}

/// Groups are listed before they are tested. One loop over all of a query's groups ends once,
/// whereas a loop for each run would be mispredicted for each.
const QUEUE: usize = 64;
/// This many groups of a run are listed without a branch.
const AT_ONCE: usize = 4;

/// A *note* is a group that had hits: its first slot, above its mask. It holds slots below this.
pub const NOTED_SLOTS: usize = 1 << (32 - GROUP);

#[inline(always)]
fn list_hits(list: &mut [u32], first: u32, hits: u8) {
    let slots = set_lanes(hits).map(|position| first + position);
    list[..GROUP as usize].copy_from_slice(&slots);
}

/// One thread's scratch.
pub struct Scanner {
    /// Each group's first slot, and its run's end.
    queue: [[u32; 2]; QUEUE + AT_ONCE],
    /// Starts with the slots that the last scan collected.
    /// After a scan that only counts, it starts with `notes` notes instead.
    pub hits: Vec<u32>,
    pub notes: usize,
}

impl Default for Scanner {
    fn default() -> Self {
        Self { queue: [[0; 2]; QUEUE + AT_ONCE], hits: Vec::new(), notes: 0 }
    }
}

impl Scanner {
    #[inline(always)]
    fn ensure_room(&mut self, room: usize) {
        if self.hits.len() < room {
            let more = 2 * room - self.hits.len();
            make_room(&mut self.hits, more);
            self.hits.resize(2 * room, 0);
        }
    }

    /// Collects `found` slots from the notes of an earlier scan, and returns the notes after them.
    pub fn replay<'a>(&mut self, notes: &'a [u32], found: usize) -> &'a [u32] {
        self.ensure_room(found + GROUP as usize);
        let (mut notes, mut collected) = (notes.iter(), 0);
        while collected < found
            && let Some(&note) = notes.next()
        {
            list_hits(&mut self.hits[collected..], note >> GROUP, note as u8);
            collected += (note as u8).count_ones() as usize;
        }
        notes.as_slice()
    }

    /// Counts the slots of `runs` that pass the test and, with `COLLECT`, lists them in `hits`.
    pub fn scan<T: Coordinate, const COLLECT: bool>(
        &mut self,
        records: &HostRecords<T>,
        runs: &[Run],
        test: Test<T>,
    ) -> usize {
        test.specialized(
            #[inline(always)]
            |vectors, test| self.scan_with::<T, COLLECT>(records, runs, vectors, test),
        )
    }

    #[inline(always)]
    fn scan_with<T: Real, const COLLECT: bool>(
        &mut self,
        records: &HostRecords<T>,
        runs: &[Run],
        vectors: Vectors,
        test: Test<T>,
    ) -> usize {
        let (mut runs, mut found) = (runs.iter(), 0);
        let (mut begin, mut end, mut notes) = (0, 0, 0);
        loop {
            let mut queued = 0;
            while queued < QUEUE {
                if begin >= end {
                    let Some(run) = runs.next() else { break };
                    // These bounds are for a damaged table.
                    end = run[1].min(records.count as u32);
                    begin = run[0].min(end);
                }
                for (i, entry) in self.queue[queued..][..AT_ONCE].iter_mut().enumerate() {
                    *entry = [begin + i as u32 * GROUP, end];
                }
                queued += AT_ONCE.min((end - begin).div_ceil(GROUP) as usize);
                begin += AT_ONCE as u32 * GROUP;
            }

            let room = if COLLECT { found } else { notes } + (queued + 1) * GROUP as usize;
            self.ensure_room(room);
            let collected = &mut self.hits[..];
            for &[first, end] in &self.queue[..queued] {
                let ([x, y, z], _) =
                    vectors.unpack(group_at(records.records, first).each_ref(), test.centre);
                let in_run = (1u32 << (end - first).min(GROUP)) - 1;
                let hits = (test.hits::<{ GROUP as usize }>(vectors, |i| [x[i], y[i], z[i]])
                    & in_run) as u8;
                if COLLECT {
                    list_hits(&mut collected[found..], first, hits);
                } else {
                    collected[notes] = first << GROUP | u32::from(hits);
                    notes += usize::from(hits != 0);
                }
                found += u32::from(hits).count_ones() as usize;
            }
            if queued < QUEUE {
                self.notes = notes;
                return found;
            }
        }
    }
}
