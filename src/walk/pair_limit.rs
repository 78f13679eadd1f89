//! Refusing a result of too many pairs.

use std::hash::{BuildHasher, RandomState};

use anyhow::{Context, Result};
use tch::{Device, TchError};

use crate::cpu::{ensure_room, physical_memory};

const SAMPLE: u64 = 512;
/// Sampling ends if this many estimates in a row, from the first on, are within the limit.
const FIRST_LOOK: u64 = 32;
/// The chance that one test of a sample refuses a result that fits. There are at most `SAMPLE²`.
const DOUBT: f64 = 1e-26;

/// The most pairs of one result.
#[derive(Clone, Copy)]
pub struct PairLimit {
    pub most: u64,
    /// What each pair takes of the host's memory.
    host_bytes: usize,
    /// The pairs of the result that each one counted stands for.
    copies: u64,
}

impl PairLimit {
    /// On the CPU an allocation can succeed and the process be killed when it is written, so there
    /// the pairs must also fit in the machine's memory.
    pub fn new(stated: u64, pair_bytes: usize, device: Device) -> Self {
        let host_bytes = if device == Device::Cpu { pair_bytes } else { 0 };
        let fitting = physical_memory().checked_div(host_bytes);
        Self {
            most: fitting.map_or(stated, |pairs| stated.min(pairs as u64)),
            host_bytes,
            copies: 1,
        }
    }

    /// For the pairs that are only counted, beyond a result of a fixed length.
    pub fn of_count(most: u64) -> Self {
        Self { most, host_bytes: 0, copies: 1 }
    }

    pub fn counting_one_of(self, copies: usize) -> Self {
        Self { most: self.most / copies as u64, copies: copies as u64, ..self }
    }

    pub fn check(self, counted: u64) -> Result<usize> {
        let (pairs, most) = (counted.saturating_mul(self.copies), self.most * self.copies);
        if pairs > most {
            let message = format!(
                "out of memory: the result has {pairs} pairs or more, and at most {most} can be held"
            );
            return Err(TchError::Torch(message).into());
        }
        // A result's tensors are allocated before any is written, so each alone would seem to fit.
        ensure_room(pairs as usize * self.host_bytes)?;
        Ok(counted as usize)
    }

    /// Refuses what is well past the limit, since counting up to it would take a CPU seconds.
    ///
    /// `ceiling` bounds the pairs from above. `estimate` picks a row by a random number, and returns
    /// its length times the number of rows; its mean is thus the number of pairs.
    pub fn check_sample(self, ceiling: u64, estimate: impl FnMut(u64) -> u64) -> Result<()> {
        if ceiling <= self.most {
            return Ok(());
        }
        // With fixed rows, some input that fits would be refused on every call.
        self.sample(RandomState::new(), estimate)
    }

    fn sample(self, random: impl BuildHasher, mut estimate: impl FnMut(u64) -> u64) -> Result<()> {
        let mut past_limit = vec![];
        for draw in 0..SAMPLE {
            let pairs = estimate(random.hash_one(draw));
            if pairs > self.most {
                past_limit.insert(past_limit.partition_point(|&larger| larger > pairs), pairs);
                self.check(least_mean(&past_limit)).context("by a sample of the queries")?;
            } else if past_limit.is_empty() && draw + 1 == FIRST_LOOK {
                break;
            }
        }
        Ok(())
    }
}

/// A lower bound on the mean of all estimates, from the largest of a sample in descending order.
///
/// If a share `p` of all estimates reach some value, then `k` of the sample do so with a chance of
/// at most `C(SAMPLE, k) * p^k`. Setting that to `DOUBT` bounds `p`, whatever the distribution, and
/// the mean is at least `p` times the value.
fn least_mean(largest: &[u64]) -> u64 {
    let mut log_choices = 0.0;
    let bounds = (1..).zip(largest).map(|(k, &value): (u64, _)| {
        log_choices += ((SAMPLE + 1 - k) as f64 / k as f64).ln();
        let share = ((DOUBT.ln() - log_choices) / k as f64).exp();
        (share * value as f64) as u64
    });
    bounds.max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use std::hash::{BuildHasherDefault, DefaultHasher};

    use super::*;

    const ROWS: u64 = 1 << 20;

    /// Whether a sample refuses rows of these lengths, if they have `excess` times the limit.
    fn refuses(length: impl Fn(u64) -> u64, excess: u64) -> bool {
        let limit = PairLimit::of_count((0..ROWS).map(&length).sum::<u64>() / excess);
        let seeded = BuildHasherDefault::<DefaultHasher>::new();
        limit.sample(seeded, |random| ROWS * length(random % ROWS)).is_err()
    }

    #[test]
    fn a_result_at_the_limit_passes_however_its_rows_vary() {
        for period in 1..100 {
            assert!(!refuses(|row| if row % period == 0 { 1 << 20 } else { 1 }, 1));
            assert!(!refuses(|row| if row < ROWS / period { 1000 } else { 0 }, 1));
            assert!(!refuses(|row| ROWS / (1 + row / period), 1));
        }
    }

    #[test]
    fn a_result_well_past_the_limit_is_refused() {
        assert!(refuses(|_| 3000, 2));
        assert!(refuses(|row| row, 6));
        assert!(refuses(|row| if row % 5 == 0 { 200_000 } else { 4 }, 6));
    }

    #[test]
    fn long_rows_just_where_one_sample_looked_do_not_fool_the_next() {
        let (limit, mut seen) = (PairLimit::of_count(1000 * SAMPLE), vec![]);
        let look = |random| {
            seen.push(random % ROWS);
            if seen.len() == 1 { limit.most + 1 } else { 0 }
        };
        limit.check_sample(u64::MAX, look).unwrap();
        let estimate = |random| ROWS * 1000 * u64::from(seen.contains(&(random % ROWS)));
        assert!(limit.check_sample(u64::MAX, estimate).is_ok());
    }

    #[test]
    fn a_usual_search_gives_few_rows_and_a_small_one_none() {
        for (ceiling, expected) in [(1000, 0), (1001, FIRST_LOOK)] {
            let mut drawn = 0;
            let estimate = |_| {
                drawn += 1;
                900
            };
            PairLimit::of_count(1000).check_sample(ceiling, estimate).unwrap();
            assert_eq!(drawn, expected);
        }
    }
}
