//! A convolution's geometry. `kernels/voxelize/strided.cu` has the same arithmetic.

use anyhow::{Result, ensure};

use crate::cuda::kernel_struct;
use crate::torch::Call;

const MAX_TAPS: usize = 1 << 20;
const MAX_SIZE: i64 = i32::MAX as i64;

kernel_struct! {
    /// The taps that read one input are evenly spaced, and so are their outputs.
    pub struct Axis {
        pub size: u32,
        stride: u32,
        padding: u32,
        dilation: u32,
        /// The steps from one such tap to the next, and back from its output to the next.
        tap_step: u32,
        output_step: u32,
        /// The greatest common divisor of the stride and the dilation.
        divisor: u32,
        /// That of `output_step`, modulo `tap_step`.
        inverse: u32,
        /// The most taps that read one input.
        fan_out: u32,
    }
}

impl Axis {
    fn new([size, stride, padding, dilation]: [i64; 4]) -> Self {
        // Euclid's algorithm, extended.
        let (mut remainders, mut factors) = ((dilation, stride), (1, 0));
        while remainders.1 != 0 {
            let quotient = remainders.0 / remainders.1;
            remainders = (remainders.1, remainders.0 - quotient * remainders.1);
            factors = (factors.1, factors.0 - quotient * factors.1);
        }
        let (divisor, tap_step) = (remainders.0, stride / remainders.0);
        Self {
            size: size as u32,
            stride: stride as u32,
            padding: padding as u32,
            dilation: dilation as u32,
            tap_step: tap_step as u32,
            output_step: (dilation / divisor) as u32,
            divisor: divisor as u32,
            inverse: i64::rem_euclid(factors.0, tap_step) as u32,
            fan_out: (size as u32).div_ceil(tap_step as u32),
        }
    }

    /// Each tap that reads an input, with its output.
    #[inline]
    pub fn readers(self, input: i32) -> impl Iterator<Item = (u32, i64)> + Clone {
        let (place, stride) = (i64::from(input) + i64::from(self.padding), i64::from(self.stride));
        let rest = place.rem_euclid(stride) as u32;
        let first =
            u64::from(rest / self.divisor) * u64::from(self.inverse) % u64::from(self.tap_step);
        let output = (place - first as i64 * i64::from(self.dilation)) / stride;
        let end = if rest.is_multiple_of(self.divisor) { self.size } else { 0 };
        let step = move |&(tap, output): &(u32, i64)| {
            Some((tap.saturating_add(self.tap_step), output - i64::from(self.output_step)))
        };
        std::iter::successors(Some((first as u32, output)), step)
            .take_while(move |&(tap, _)| tap < end)
    }
}

kernel_struct! {
    /// An axis that the input lacks has one tap.
    pub struct Window {
        pub axes: [Axis; 3],
    }
}

impl Window {
    pub fn new(call: &Call, dims: usize) -> Result<Self> {
        let mut columns = [[1, 1, 0, 1]; 3];
        for (i, name) in ["kernel_size", "stride", "padding", "dilation"].into_iter().enumerate() {
            let (given, least): (&[i64], _) = (call.get(name)?, columns[0][i]);
            ensure!(
                given.len() == 1 || given.len() == dims,
                "{name} must be an int or one for each of the {dims} axes, got {given:?}"
            );
            ensure!(
                given.iter().all(|size| (least..=MAX_SIZE).contains(size)),
                "{name} must be from {least} to {MAX_SIZE}, got {given:?}"
            );
            if call.get("submanifold")? {
                let is_odd = given.iter().all(|size| size % 2 == 1);
                ensure!(i != 0 || is_odd, "{name} must be odd with submanifold, got {given:?}");
                let is_default = matches!(i, 0 | 3) || given.iter().all(|&size| size == least);
                ensure!(is_default, "{name} must be {least} with submanifold, got {given:?}");
            }
            (0..dims).for_each(|axis| columns[axis][i] = given[axis % given.len()]);
        }
        let sizes = columns.map(|column| column[0] as usize);
        ensure!(
            sizes.into_iter().fold(1, usize::saturating_mul) <= MAX_TAPS,
            "kernel_size must give at most {MAX_TAPS} taps, got {:?}",
            &sizes[..dims]
        );
        Ok(Self { axes: columns.map(Axis::new) })
    }

    pub fn taps(&self) -> usize {
        self.axes.iter().map(|axis| axis.size as usize).product()
    }

    /// The most outputs that read one input.
    pub fn fan_out(&self) -> usize {
        self.axes.iter().map(|axis| axis.fan_out as usize).product()
    }

    /// From an output to the input of a tap, in a centred kernel.
    pub fn offset(&self, tap: usize) -> [i64; 3] {
        let [_, columns, layers] = self.axes.map(|axis| axis.size as usize);
        let taps = [tap / layers / columns, tap / layers % columns, tap % layers];
        [0, 1, 2].map(|i| {
            (taps[i] as i64 - i64::from(self.axes[i].size / 2)) * i64::from(self.axes[i].dilation)
        })
    }
}
