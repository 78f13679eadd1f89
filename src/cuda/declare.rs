//! Constants, structs and kernels that are defined once, in Rust, and declared to CUDA from there.

use std::fmt;
use std::marker::PhantomData;

use tch::Tensor;

use crate::torch::TensorExt;

/// Lines of CUDA C++, each once.
#[derive(Default)]
pub struct Declarations(Vec<String>);

impl Declarations {
    pub fn add(&mut self, line: String) {
        if !self.has(&line) {
            self.0.push(line);
        }
    }

    pub(super) fn has(&self, line: &String) -> bool {
        self.0.contains(line)
    }
}

impl fmt::Display for Declarations {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|line| writeln!(formatter, "{line}"))
    }
}

/// A type with the same layout in Rust and in a kernel.
pub trait CudaType {
    /// Its spelling in CUDA C++.
    fn name() -> String;
    /// Declares it, after all that it needs.
    fn declare(_: &mut Declarations) {}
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

    fn declare(declarations: &mut Declarations) {
        T::declare(declarations);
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

    fn declare(declarations: &mut Declarations) {
        T::declare(declarations);
    }
}

/// Defines a `#[repr(C)]` struct that CUDA C++ has too. `struct Name: constants` says that the
/// code which reads it there needs those constants.
macro_rules! kernel_struct {
    ($(#[$meta:meta])* $visibility:vis struct $name:ident $(: $($needs:path),+)? {
        $($(#[$field_meta:meta])* $field_visibility:vis $field:ident: $type:ty,)*
    }) => {
        $(#[$meta])*
        #[repr(C)]
        #[derive(Clone, Copy)]
        $visibility struct $name {
            $($(#[$field_meta])* $field_visibility $field: $type,)*
        }

        impl $crate::cuda::CudaType for $name {
            fn name() -> String {
                stringify!($name).into()
            }

            fn declare(declarations: &mut $crate::cuda::Declarations) {
                $($($needs(declarations);)+)?
                $(<$type as $crate::cuda::CudaType>::declare(declarations);)*
                let fields = [$(
                    format!("{} {};", <$type as $crate::cuda::CudaType>::name(), stringify!($field))
                ),*];
                declarations.add(format!("struct {} {{ {} }};", stringify!($name), fields.join(" ")));
            }
        }
    };
}
pub(crate) use kernel_struct;

/// Defines integer constants, and a function `constants` that declares them in CUDA C++.
/// A `usize` is a `u32` there, where 64-bit arithmetic is slow.
macro_rules! shared_constants {
    ($($(#[$meta:meta])* $visibility:vis const $name:ident: $type:ty = $value:expr;)*) => {
        $($(#[$meta])* $visibility const $name: $type = $value;)*

        pub fn constants(declarations: &mut $crate::cuda::Declarations) {
            $(declarations.add(format!(
                "constexpr {0} {1} = ({0}){2}ull;",
                stringify!($type).replace("usize", "u32"),
                stringify!($name),
                $name,
            ));)*
        }
    };
}
pub(crate) use shared_constants;

/// A kernel whose one argument is a `T`. Its program gets the prototype, so a definition with
/// another parameter does not compile, and a program without the prototype refuses the launch.
pub struct Kernel<T> {
    pub name: &'static str,
    pub argument: PhantomData<fn(T)>,
}

impl<T: CudaType> Kernel<T> {
    pub fn prototype(&self) -> String {
        format!("extern \"C\" __global__ void {}({});", self.name, T::name())
    }
}

/// Defines a [`Kernel`] for each, with its name in CUDA C++, and a function `kernels` that declares
/// them all.
macro_rules! kernels {
    ($($name:ident($argument:ty);)*) => {
        $(
            #[expect(non_upper_case_globals)]
            const $name: $crate::cuda::Kernel<$argument> = $crate::cuda::Kernel {
                name: stringify!($name),
                argument: std::marker::PhantomData,
            };
        )*

        fn kernels(declarations: &mut $crate::cuda::Declarations) {
            $(
                <$argument as $crate::cuda::CudaType>::declare(declarations);
                declarations.add($name.prototype());
            )*
        }
    };
}
pub(crate) use kernels;
