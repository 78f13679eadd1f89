//! Work that only the device knows to be needed.

use tch::Tensor;

use super::{DevicePtr, kernel_struct};

kernel_struct! {
    /// A kernel that is given one does nothing if it `is_shut`, as `kernels/prelude.cuh` has it.
    pub struct Gate {
        word: DevicePtr<u32>,
    }
}

impl Gate {
    pub const OPEN: Self = Self { word: DevicePtr::NULL };

    /// Shut while the tensor's first word is zero. The tensor must outlive the launches.
    pub fn of(word: &Tensor) -> Self {
        Self { word: DevicePtr::of(word) }
    }
}
