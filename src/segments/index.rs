//! An index as users bring it: int32 or int64, each entry a row or -1.

use std::ops::Range;

use anyhow::{Result, bail, ensure};
use tch::{Device, Tensor};

use crate::cpu::vectorized;
use crate::cuda::{DevicePtr, Grid, Program, Stream, kernel_struct, kernels, shared_constants};
use crate::torch::{TensorExt, ensure_on};

/// Whoever reads one skips each entry that is not below `limit`, so no entry can do harm.
pub struct Index {
    tensor: Tensor,
    /// The number of entries.
    pub length: usize,
    /// The number of rows that they name.
    pub limit: usize,
    is_wide: bool,
    is_strict: bool,
}

impl Index {
    pub fn new(name: &str, index: &Tensor, limit: usize) -> Result<Self> {
        let is_wide = match index.dtype_name() {
            "int32" => false,
            "int64" => true,
            other => bail!("{name} must be int32 or int64, got {other}"),
        };
        let length = index.shape().iter().product::<i64>() as usize;
        Ok(Self { tensor: index.packed()?, length, limit, is_wide, is_strict: false })
    }

    /// Refuses an entry that is neither a row nor -1: here on the CPU, and on CUDA with an assertion
    /// in the kernel that reads it.
    pub fn strict(self) -> Result<Self> {
        let index = self.strict_as_read();
        index.check().map(|()| index)
    }

    /// As `strict`, for a reader on the CPU that calls `check` if it meets such an entry.
    pub fn strict_as_read(self) -> Self {
        Self { is_strict: true, ..self }
    }

    pub fn check(&self) -> Result<()> {
        if self.is_strict && self.device() == Device::Cpu {
            let limit = self.limit as i64;
            let bad = match self.on_cpu()? {
                HostIndex::Narrow(entries) => first_bad(entries, limit),
                HostIndex::Wide(entries) => first_bad(entries, limit),
            };
            if let Some(entry) = bad {
                bail!("index must be from -1 to {}, got {entry}, which is out of range", limit - 1);
            }
        }
        Ok(())
    }

    /// Checks that it is on the device of the argument `values`.
    pub fn beside(self, values: &Tensor) -> Result<Self> {
        ensure_on(values.place(), "values", "index", &self.tensor)?;
        Ok(self)
    }

    /// For a call whose result is empty, so that no other kernel reads the entries.
    pub fn assert_on_device(&self) -> Result<()> {
        if self.device() == Device::Cpu || !self.is_strict {
            return Ok(());
        }
        let kernels = Stream::current(self.device())?.load(&PROGRAM, &[])?;
        kernels.launch(check_entries, Grid::covering(self.length, THREADS), self.on_gpu())
    }

    /// Checks that the shape of the argument `name` begins with this one's.
    pub fn ensure_leads(&self, name: &str, tensor: &Tensor) -> Result<()> {
        ensure!(
            tensor.shape().starts_with(self.shape()),
            "{name} must have a shape that begins with that of index, {:?}, got {:?}",
            self.shape(),
            tensor.shape()
        );
        Ok(())
    }

    pub fn shape(&self) -> &[i64] {
        self.tensor.shape()
    }

    pub fn device(&self) -> Device {
        self.tensor.place()
    }

    pub fn on_cpu(&self) -> Result<HostIndex<'_>> {
        Ok(if self.is_wide {
            HostIndex::Wide(self.tensor.as_slice()?)
        } else {
            HostIndex::Narrow(self.tensor.as_slice()?)
        })
    }

    pub fn on_gpu(&self) -> DeviceIndex {
        DeviceIndex {
            entries: DevicePtr::of(&self.tensor),
            length: self.length as u64,
            limit: self.limit as u64,
            is_wide: self.is_wide,
            is_strict: self.is_strict,
        }
    }
}

fn first_bad<T: Copy + Into<i64>>(entries: &[T], limit: i64) -> Option<i64> {
    let is_bad = |entry: i64| (entry < -1) | (entry >= limit);
    let entries = entries.iter().map(|&entry| entry.into());
    // A loop that cannot end early takes vector instructions.
    let has_bad = vectorized(
        #[inline(always)]
        || entries.clone().fold(false, |any, entry| any | is_bad(entry)),
    );
    has_bad.then(|| entries.into_iter().find(|&entry| is_bad(entry))).flatten()
}

#[derive(Clone, Copy)]
pub enum HostIndex<'a> {
    Narrow(&'a [i32]),
    Wide(&'a [i64]),
}

impl HostIndex<'_> {
    /// The row at a position. Padding, and a position past the end, give one beyond any limit.
    #[inline(always)]
    pub fn at(self, position: usize) -> usize {
        match self {
            Self::Narrow(entries) => entries.get(position).map_or(usize::MAX, |&row| row as usize),
            Self::Wide(entries) => entries.get(position).map_or(usize::MAX, |&row| row as usize),
        }
    }

    /// Starts `rows` with those at some positions. Padding gives one beyond any limit.
    #[inline(always)]
    pub fn narrowed(self, positions: Range<usize>, rows: &mut [u32]) {
        let rows = &mut rows[..positions.len()];
        match self {
            Self::Narrow(entries) => {
                rows.copy_from_slice(bytemuck::cast_slice(&entries[positions]))
            }
            Self::Wide(entries) => {
                for (row, &entry) in rows.iter_mut().zip(&entries[positions]) {
                    *row = u32::try_from(entry).unwrap_or(u32::MAX);
                }
            }
        }
    }
}

kernel_struct! {
    /// `kernels/segments/index.cuh` reads it.
    pub struct DeviceIndex {
        entries: DevicePtr<u8>,
        length: u64,
        limit: u64,
        is_wide: bool,
        is_strict: bool,
    }
}

impl DeviceIndex {
    pub const NONE: Self =
        Self { entries: DevicePtr::NULL, length: 0, limit: 0, is_wide: false, is_strict: false };
}

shared_constants! {
    const THREADS: u32 = 256;
}

kernels! {
    check_entries(DeviceIndex);
}

pub static PROGRAM: Program = Program {
    files: &["segments/check.cu"],
    settings: &[],
    samples: &[&[]],
    declares: &[constants, kernels],
};
