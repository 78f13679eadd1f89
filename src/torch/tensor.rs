//! Describing tensors, and viewing their memory.

use std::ops::Range;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

use anyhow::{Result, anyhow, ensure};
use bytemuck::Pod;
use tch::{Device, Tensor};

use super::abi::Description;

/// A device as torch prints it.
pub fn device_name(device: Device) -> String {
    match device {
        Device::Cpu => "cpu".into(),
        Device::Cuda(index) => format!("cuda:{index}"),
        _ => "an unsupported device".into(),
    }
}

/// Checks that the argument `name` is on the device of the argument `owner`.
pub fn ensure_on(device: Device, owner: &str, name: &str, tensor: &Tensor) -> Result<()> {
    ensure!(
        tensor.place() == device,
        "{name} must be on the device of {owner}, {}, got {}",
        device_name(device),
        device_name(tensor.device())
    );
    Ok(())
}

/// An operand for tch's calls on two tensors. Its calls that take a `Scalar` panic when they fail,
/// as they do for want of memory, because dropping the `Scalar` finds the error first.
pub fn number(value: i64) -> Result<Tensor> {
    Ok(Tensor::f_from_slice(&[value])?.f_squeeze()?)
}

pub trait TensorExt {
    /// As `size` and `device`, in a fraction of their time.
    fn shape(&self) -> &[i64];
    fn place(&self) -> Device;
    /// The dtype as torch prints it, such as `int32`. Unlike `kind`, it knows every dtype.
    fn dtype_name(&self) -> &'static str;
    fn has_dtype_of(&self, other: &Tensor) -> bool;
    fn element_bytes(&self) -> usize;
    /// The addresses of a contiguous tensor's bytes.
    fn addresses(&self) -> Range<usize>;
    /// Whether two contiguous tensors share memory.
    fn overlaps(&self, other: &Tensor) -> bool;
    /// Whether the tensor is contiguous and starts at a multiple of `alignment` bytes.
    fn is_packed(&self, alignment: usize) -> bool;
    /// This tensor if it is contiguous and aligned to its elements, otherwise a copy that is.
    fn packed(&self) -> Result<Tensor>;
    /// A contiguous copy in new memory.
    fn packed_copy(&self) -> Result<Tensor>;
    /// The memory of a contiguous CPU tensor. `T` need not be the dtype.
    fn as_slice<T: Pod>(&self) -> Result<&[T]>;
    /// As `as_slice`, for a tensor whose memory no other handle reaches, such as a new one.
    fn as_mut_slice<T: Pod>(&mut self) -> Result<&mut [T]>;
    /// Some elements of a contiguous CPU tensor that is written in place.
    ///
    /// # Safety
    /// Nothing else may read or write those elements while the slice lives.
    #[expect(clippy::mut_from_ref)]
    unsafe fn in_place<T: Pod>(&self, elements: Range<usize>) -> Result<&mut [T]>;
    /// A range of the bytes of a contiguous CPU tensor, for threads to share.
    ///
    /// # Safety
    /// No plain slice of those bytes may be in use while they are written.
    unsafe fn atomics<A: Atomic>(&self, bytes: Range<usize>) -> Result<&[A]>;
}

impl TensorExt for Tensor {
    fn shape(&self) -> &[i64] {
        Description::shape_of(self)
    }

    fn place(&self) -> Device {
        Description::of(self).device()
    }

    fn dtype_name(&self) -> &'static str {
        Description::of(self).dtype_name()
    }

    fn has_dtype_of(&self, other: &Tensor) -> bool {
        self.dtype_name() == other.dtype_name()
    }

    fn element_bytes(&self) -> usize {
        Description::of(self).element_bytes
    }

    fn addresses(&self) -> Range<usize> {
        let Description { data, element_count, element_bytes, .. } = Description::of(self);
        data as usize..data as usize + element_count * element_bytes
    }

    fn overlaps(&self, other: &Tensor) -> bool {
        let (ours, theirs) = (self.addresses(), other.addresses());
        ours.start.max(theirs.start) < ours.end.min(theirs.end)
    }

    fn is_packed(&self, alignment: usize) -> bool {
        let Description { data, contiguous, .. } = Description::of(self);
        contiguous && (data as usize).is_multiple_of(alignment)
    }

    fn packed(&self) -> Result<Tensor> {
        if self.is_packed(self.element_bytes()) {
            Ok(self.shallow_clone())
        } else {
            self.packed_copy()
        }
    }

    fn packed_copy(&self) -> Result<Tensor> {
        // `contiguous` copies only what is strided, and `empty_like` would keep dense strides.
        if !self.is_contiguous() {
            return Ok(self.f_contiguous()?);
        }
        let mut copy = self.f_empty_like()?;
        copy.f_copy_(self)?;
        Ok(copy)
    }

    fn as_slice<T: Pod>(&self) -> Result<&[T]> {
        let Some(bytes) = host_bytes(self)? else {
            return Ok(&[]);
        };
        // SAFETY: these are the tensor's own bytes, which live as long as the borrowed handle.
        bytemuck::try_cast_slice(unsafe { &*bytes }).map_err(cast_error)
    }

    fn as_mut_slice<T: Pod>(&mut self) -> Result<&mut [T]> {
        let Some(bytes) = host_bytes(self)? else {
            return Ok(&mut []);
        };
        ensure!(Description::of(self).is_unique, "internal error: the tensor's memory is shared");
        // SAFETY: as in `as_slice`; this is the memory's only handle, and it is borrowed uniquely.
        bytemuck::try_cast_slice_mut(unsafe { &mut *bytes }).map_err(cast_error)
    }

    unsafe fn in_place<T: Pod>(&self, elements: Range<usize>) -> Result<&mut [T]> {
        let part = host_part(self, elements.start * size_of::<T>()..elements.end * size_of::<T>())?;
        // SAFETY: the part is aligned and within the tensor, and the caller has it to itself.
        Ok(unsafe { &mut *part })
    }

    unsafe fn atomics<A: Atomic>(&self, bytes: Range<usize>) -> Result<&[A]> {
        let part = host_part(self, bytes)?;
        // SAFETY: the part is aligned and within the tensor, and any bytes are a valid `Atomic`.
        Ok(unsafe { &*part })
    }
}

/// An atomic integer. The trait is not exported, so there are no others.
pub trait Atomic {}
impl Atomic for AtomicU16 {}
impl Atomic for AtomicU32 {}
impl Atomic for AtomicU64 {}

/// `None` for an empty tensor, whose pointer may be null.
fn host_bytes(tensor: &Tensor) -> Result<Option<*mut [u8]>> {
    let about = Description::of(tensor);
    ensure!(
        about.device() == Device::Cpu && about.contiguous,
        "internal error: expected a contiguous CPU tensor"
    );
    let length = about.element_count * about.element_bytes;
    Ok((length > 0).then(|| std::ptr::slice_from_raw_parts_mut(about.data, length)))
}

fn host_part<T>(tensor: &Tensor, bytes: Range<usize>) -> Result<*mut [T]> {
    let Some(all) = host_bytes(tensor)?.filter(|_| !bytes.is_empty()) else {
        return Ok(std::ptr::slice_from_raw_parts_mut(std::ptr::dangling_mut(), 0));
    };
    let start = all.cast::<u8>().wrapping_add(bytes.start).cast::<T>();
    ensure!(bytes.end <= all.len() && start.is_aligned(), "internal error: bad view {bytes:?}");
    Ok(std::ptr::slice_from_raw_parts_mut(start, bytes.len() / size_of::<T>()))
}

fn cast_error(error: bytemuck::PodCastError) -> anyhow::Error {
    anyhow!("internal error: cannot view a tensor's memory: {error}")
}
