//! The two float types that coordinates are computed in.

use bytemuck::Pod;
use num_traits::Float;

pub trait Real: Float + Pod + Default + Send + Sync {
    /// Rounds to the nearest.
    fn of(value: f64) -> Self;
    fn of_integer(value: i64) -> Self;
    fn widened(self) -> f64;
    fn bits(self) -> u64;
    fn with_bits(bits: u64) -> Self;
    fn next_above(self) -> Self;
    /// Rounds toward zero and saturates; NaN gives 0.
    fn truncated(self) -> i64;
    /// The floor, of a value that is first clamped to plus or minus `bound`, which is below 2^63.
    /// Knowing the range saves most of the instructions of [`Self::floored`].
    fn floored_within(self, bound: f32) -> i64;

    /// As `floor`, which is a library call on the x86-64 baseline.
    #[inline(always)]
    fn floored(self) -> i64 {
        let truncated = self.truncated();
        truncated.saturating_sub((Self::of_integer(truncated) > self).into())
    }
}

macro_rules! real {
    ($float:ty) => {
        impl Real for $float {
            #[inline(always)]
            fn of(value: f64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn of_integer(value: i64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn widened(self) -> f64 {
                self.into()
            }

            #[inline(always)]
            fn bits(self) -> u64 {
                self.to_bits().into()
            }

            #[inline(always)]
            fn with_bits(bits: u64) -> Self {
                Self::from_bits(bits as _)
            }

            #[inline(always)]
            fn next_above(self) -> Self {
                self.next_up()
            }

            #[inline(always)]
            fn floored_within(self, bound: f32) -> i64 {
                assert!(bound.abs() < i64::MAX as f32);
                let (low, high) = (Self::from(-bound), Self::from(bound));
                let above = if self > low { self } else { low };
                let value = if above < high { above } else { high };
                // SAFETY: the comparisons leave a value within the bounds, for NaN too.
                let truncated = unsafe { value.to_int_unchecked::<i64>() };
                truncated - i64::from(truncated as Self > value)
            }

            #[inline(always)]
            fn truncated(self) -> i64 {
                self as i64
            }
        }
    };
}

real!(f32);
real!(f64);

/// Calls a function that is generic over [`Real`], with the type of a cloud.
macro_rules! with_real {
    ($cloud:expr, $($function:ident)::+($($argument:expr),* $(,)?)) => {
        if $cloud.is_double() {
            $($function)::+::<f64>($($argument),*)
        } else {
            $($function)::+::<f32>($($argument),*)
        }
    };
}
pub(crate) use with_real;
