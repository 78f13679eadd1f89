//! The argument `mask`. Kernels skip a key where it is false; the CPU packs the other keys first.

use anyhow::{Result, ensure};
use tch::{Device, Tensor};

use super::map::{Keys, apart_from};
use crate::cuda::DevicePtr;
use crate::torch::{Call, TensorExt, empty_as, ensure_on};

/// Without a tensor, it is true everywhere.
pub struct Mask(Option<Tensor>);

impl Mask {
    /// `written` are the tensors that the call changes.
    pub fn of_call(call: &Call, keys: &Keys, written: &[&Tensor]) -> Result<Self> {
        let Some(mask) = call.get::<Option<&Tensor>>("mask")? else {
            return Ok(Self(None));
        };
        ensure_on(keys.tensor.place(), "keys", "mask", mask)?;
        ensure!(
            mask.dtype_name() == "bool" && mask.shape() == [keys.count as i64],
            "mask must be bool [{}], with an element for each key, got {} {:?}",
            keys.count,
            mask.dtype_name(),
            mask.shape()
        );
        Ok(Self(Some(apart_from(mask.packed()?, written)?)))
    }

    /// Null for all keys.
    pub fn on_gpu(&self) -> DevicePtr<u8> {
        DevicePtr::of_optional(self.0.as_ref())
    }

    /// Whether the key at a position counts.
    pub fn on_cpu(&self) -> Result<impl Fn(usize) -> bool + Sync + Copy> {
        let flags = self.host_flags()?.unwrap_or_default();
        Ok(move |position: usize| flags.get(position) != Some(&0))
    }

    fn host_flags(&self) -> Result<Option<&[u8]>> {
        self.0.as_ref().filter(|mask| mask.place() == Device::Cpu).map(Tensor::as_slice).transpose()
    }

    /// On the CPU the keys that count, and on CUDA all.
    pub fn select(&self, keys: Keys) -> Result<Keys> {
        let Some(flags) = self.host_flags()?.filter(|flags| flags.contains(&0)) else {
            return Ok(keys);
        };
        let count = flags.iter().filter(|&&flag| flag != 0).count();
        let dim = keys.tensor.numel() / keys.count;
        let mut tensor = empty_as(&[count, dim], &keys.tensor, Device::Cpu)?;
        let (given, bytes) = (keys.tensor.as_slice::<u8>()?, dim * keys.tensor.element_bytes());
        let chosen = given.chunks_exact(bytes).zip(flags).filter(|&(_, &flag)| flag != 0);
        let places = tensor.as_mut_slice::<u8>()?.chunks_exact_mut(bytes);
        places.zip(chosen).for_each(|(place, (key, _))| place.copy_from_slice(key));
        Ok(Keys { tensor, count })
    }

    /// Moves the first `count` answers to the positions of the keys that `select` gave.
    pub fn spread<T: Copy>(&self, answers: &mut [T], mut count: usize, absent: T) -> Result<()> {
        let flags = self.host_flags()?.filter(|flags| flags.len() > count).unwrap_or_default();
        for (position, &flag) in flags.iter().enumerate().rev() {
            count = count.saturating_sub(usize::from(flag != 0));
            answers[position] = if flag != 0 { answers[count] } else { absent };
        }
        Ok(())
    }
}
