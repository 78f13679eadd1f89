//! The inner loop of every CPU search: testing runs of slots, a group at a time.

use super::Run;
use crate::cpu::make_room;
use crate::points::Real;
use crate::walk::Metric;
use crate::walk::records::{GROUP, HostRecords, Record, point_of};

pub type Group<T> = [Record<T>; GROUP as usize];

/// What differs between the float types in a search.
pub trait Coordinate: Real {
    /// Orders by measure, and then by index.
    type Key: Ord + Copy;
    fn key(measure: Self, index: u32) -> Self::Key;
    fn of_key(key: Self::Key) -> (Self, u32);

    /// A bit for each record whose measure is at most `limit`.
    ///
    /// # Safety
    /// The processor must have AVX2.
    #[cfg(target_arch = "x86_64")]
    unsafe fn test_avx2(group: &Group<Self>, test: Test<Self>) -> u32;
}

macro_rules! coordinate {
    ($float:ty, $key:ty, $avx2:ident) => {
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

            #[cfg(target_arch = "x86_64")]
            #[inline]
            #[target_feature(enable = "avx2")]
            unsafe fn test_avx2(group: &Group<Self>, test: Test<Self>) -> u32 {
                super::avx2::$avx2(group, test)
            }
        }
    };
}

coordinate!(f32, u64, test_f32);
coordinate!(f64, u128, test_f64);

#[derive(Clone, Copy)]
pub struct Test<T> {
    pub centre: [T; 3],
    pub limit: T,
    pub metric: Metric,
}

fn test_portably<T: Real>(group: &Group<T>, test: Test<T>) -> u32 {
    let is_hit = |record| test.metric.measure(point_of(record), test.centre) <= test.limit;
    group.iter().rev().fold(0, |hits, record| hits << 1 | u32::from(is_hit(record)))
}

/// For each mask of a group's hits, their positions.
static POSITIONS: [[u32; GROUP as usize]; 1 << GROUP] = {
    let mut all = [[0; GROUP as usize]; 1 << GROUP];
    let mut mask = 0;
    while mask < all.len() {
        let (mut rest, mut rank) = (mask, 0);
        while rest != 0 {
            all[mask][rank] = rest.trailing_zeros();
            (rest, rank) = (rest & (rest - 1), rank + 1);
        }
        mask += 1;
    }
    all
};

/// Groups are listed before they are tested. One loop over all of a query's groups ends once,
/// whereas a loop for each run would be mispredicted for each.
const QUEUE: usize = 64;
/// This many groups of a run are listed without a branch.
const AT_ONCE: usize = 4;

/// A *note* is a group that had hits: its first slot, above its mask. It holds slots below this.
pub const NOTED_SLOTS: usize = 1 << (32 - GROUP);

#[inline(always)]
fn list_hits(list: &mut [u32], first: u32, hits: u8) {
    let slots = POSITIONS[hits as usize].map(|position| first + position);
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
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("popcnt") {
            // SAFETY: the features were just detected.
            return unsafe { self.scan_avx2::<T, COLLECT>(records, runs, test) };
        }
        self.scan_with::<T, COLLECT>(records, runs, |group| test_portably(group, test))
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,popcnt")]
    fn scan_avx2<T: Coordinate, const COLLECT: bool>(
        &mut self,
        records: &HostRecords<T>,
        runs: &[Run],
        test: Test<T>,
    ) -> usize {
        // SAFETY: this function runs only with AVX2.
        let with = |group: &_, metric| unsafe { T::test_avx2(group, Test { metric, ..test }) };
        // The usual metric gets a loop of its own, with no branch.
        match test.metric {
            Metric::L2 => {
                self.scan_with::<T, COLLECT>(records, runs, |group| with(group, Metric::L2))
            }
            other => self.scan_with::<T, COLLECT>(records, runs, |group| with(group, other)),
        }
    }

    #[inline(always)]
    fn scan_with<T: Real, const COLLECT: bool>(
        &mut self,
        records: &HostRecords<T>,
        runs: &[Run],
        test: impl Fn(&Group<T>) -> u32,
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
                let group = records.records[first as usize..].first_chunk().expect("spare records");
                let in_run = (1u32 << (end - first).min(GROUP)) - 1;
                let hits = (test(group) & in_run) as u8;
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

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    fn agree<T: Coordinate>() {
        let value = |n: usize| T::of((n * n % 23) as f64 / 10.0 - 1.0);
        for (seed, metric) in (0..900).zip([Metric::L1, Metric::L2, Metric::Linf].iter().cycle()) {
            let mut group: Group<T> =
                std::array::from_fn(|i| std::array::from_fn(|axis| value(seed + 5 * i + axis)));
            group[seed % 7] = [T::nan(); 4];
            let centre = [seed / 3, seed / 5, seed / 7].map(value);
            let limit = metric.measure(point_of(&group[7]), centre);
            let test = Test { centre, limit, metric: *metric };
            // SAFETY: the caller detected AVX2.
            assert_eq!(unsafe { T::test_avx2(&group, test) }, test_portably(&group, test));
        }
    }

    #[test]
    fn vector_and_portable_tests_agree() {
        if is_x86_feature_detected!("avx2") {
            agree::<f32>();
            agree::<f64>();
        }
    }
}
