//! Constants and structs that are defined once, in Rust, and declared to CUDA from there.

use std::marker::PhantomData;

use tch::Tensor;

use crate::torch::TensorExt;

/// A type with the same layout in Rust and in a kernel.
pub trait CudaType {
    /// Its spelling in CUDA C++.
    fn name() -> String;
}

macro_rules! cuda_types {
    ($($type:ty),*) => {$(
        impl CudaType for $type {
            fn name() -> String {
                // `kernels/prelude.cuh` gives these types their Rust names.
                stringify!($type).into()
            }
        }
    )*};
}

cuda_types!(bool, u8, i16, u16, i32, u32, i64, u64, f32, f64);

impl<T: CudaType, const N: usize> CudaType for [T; N] {
    fn name() -> String {
        format!("Array<{}, {N}>", T::name())
    }
}

/// An address on the device. Torch's allocator reuses memory in stream order, so a tensor may be
/// dropped as soon as the last launch that uses it is queued, but no sooner.
#[repr(transparent)]
pub struct DevicePtr<T> {
    pub(super) address: usize,
    target: PhantomData<T>,
}

impl<T> DevicePtr<T> {
    pub const NULL: Self = Self { address: 0, target: PhantomData };

    /// The start of a contiguous CUDA tensor. `T` need not be the dtype.
    pub fn of(tensor: &Tensor) -> Self {
        Self { address: tensor.addresses().start, target: PhantomData }
    }

    /// Null for `None`.
    pub fn of_optional(tensor: Option<&Tensor>) -> Self {
        tensor.map_or(Self::NULL, Self::of)
    }

    /// The address `count` elements on, as a pointer to any type.
    pub fn offset<U>(self, count: usize) -> DevicePtr<U> {
        DevicePtr { address: self.address + count * size_of::<T>(), target: PhantomData }
    }
}

impl<T> Clone for DevicePtr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for DevicePtr<T> {}

impl<T: CudaType> CudaType for DevicePtr<T> {
    fn name() -> String {
        format!("{}*", T::name())
    }
}

/// Defines a `#[repr(C)]` struct whose `declaration()` is the same struct in CUDA C++.
macro_rules! kernel_struct {
    ($(#[$meta:meta])* $visibility:vis struct $name:ident {
        $($(#[$field_meta:meta])* $field_visibility:vis $field:ident: $type:ty,)*
    }) => {
        $(#[$meta])*
        #[repr(C)]
        #[derive(Clone, Copy)]
        $visibility struct $name {
            $($(#[$field_meta])* $field_visibility $field: $type,)*
        }

        impl $name {
            $visibility fn declaration() -> String {
                let fields = [$(
                    format!("{} {};", <$type as $crate::cuda::CudaType>::name(), stringify!($field))
                ),*];
                format!("struct {} {{ {} }};\n", stringify!($name), fields.join(" "))
            }
        }

        impl $crate::cuda::CudaType for $name {
            fn name() -> String {
                stringify!($name).into()
            }
        }
    };
}
pub(crate) use kernel_struct;

/// Defines integer constants, and a function `constants()` that declares them in CUDA C++.
/// A `usize` is a `u32` there, where 64-bit arithmetic is slow.
macro_rules! shared_constants {
    ($($(#[$meta:meta])* $visibility:vis const $name:ident: $type:ty = $value:expr;)*) => {
        $($(#[$meta])* $visibility const $name: $type = $value;)*

        pub fn constants() -> String {
            [$(format!(
                "constexpr {0} {1} = ({0}){2}ull;\n",
                stringify!($type).replace("usize", "u32"),
                stringify!($name),
                $name,
            )),*]
            .concat()
        }
    };
}
pub(crate) use shared_constants;
