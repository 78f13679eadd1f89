//! Queueing work on torch's current stream.

use std::ptr::null_mut;

use anyhow::{Context, Result, bail};
use cudarc::driver::{result, sys};
use tch::Device;

use super::gpu::{Gpu, Module};
use super::{CudaType, DevicePtr, Generated, Kernel, Program};

/// The shape of a launch.
#[derive(Clone, Copy)]
pub struct Grid {
    pub blocks: usize,
    pub threads: u32,
}

impl Grid {
    /// A thread for each item, in blocks of `threads`.
    pub fn covering(items: usize, threads: u32) -> Self {
        Self { blocks: items.div_ceil(threads as usize), threads }
    }
}

/// Torch's current stream on a device, for the length of one call.
#[derive(Clone, Copy)]
pub struct Stream {
    gpu: &'static Gpu,
    handle: sys::CUstream,
}

impl Stream {
    pub fn current(device: Device) -> Result<Self> {
        let Device::Cuda(index) = device else {
            bail!("internal error: expected a CUDA device, got {device:?}");
        };
        let gpu = Gpu::get(index)?;
        gpu.bind_to_thread()?;
        Ok(Self { gpu, handle: crate::torch::current_stream(index)?.cast() })
    }

    pub fn multiprocessors(self) -> usize {
        self.gpu.multiprocessors
    }

    /// Whether work queued here is being recorded into a CUDA graph.
    pub fn is_capturing(self) -> Result<bool> {
        // SAFETY: the handle is torch's current stream, which outlives the call.
        let status = unsafe { result::stream::is_capturing(self.handle) }?;
        Ok(status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE)
    }

    /// Until all that is queued has run.
    pub(super) fn wait(self) -> Result<()> {
        // SAFETY: as above.
        Ok(unsafe { result::stream::synchronize(self.handle) }?)
    }

    /// One variant of a program, compiled and loaded if this is its first use.
    pub fn load(self, program: &Program, variant: &[u32]) -> Result<Kernels> {
        self.load_with(program, variant, None)
    }

    pub fn load_with(
        self,
        program: &Program,
        variant: &[u32],
        generated: Option<&Generated>,
    ) -> Result<Kernels> {
        Ok(Kernels { stream: self, module: self.gpu.module(program, variant, generated)? })
    }

    /// Zeroes `count` elements, which must lie within one tensor.
    pub fn zero<T>(self, start: DevicePtr<T>, count: usize) -> Result<()> {
        if count > 0 {
            // SAFETY: this writes device memory only, which no Rust reference points to.
            unsafe {
                result::memset_d8_async(
                    start.address as u64,
                    0,
                    count * size_of::<T>(),
                    self.handle,
                )
            }?;
        }
        Ok(())
    }
}

/// A loaded program, bound to a stream.
#[derive(Clone, Copy)]
pub struct Kernels {
    pub stream: Stream,
    module: &'static Module,
}

impl Kernels {
    /// Queues a kernel. An empty grid does nothing.
    pub fn launch<T: CudaType + Copy + 'static>(
        &self,
        kernel: Kernel<T>,
        grid: Grid,
        argument: T,
    ) -> Result<()> {
        self.launch_with(&mut [], kernel, grid, argument)
    }

    /// As `launch`, but where the GPU can, the blocks start while the previous kernel's are still
    /// running. So the kernel must call `await_previous_kernel` before it writes to memory, or
    /// reads what that kernel writes.
    pub fn launch_early<T: CudaType + Copy + 'static>(
        &self,
        kernel: Kernel<T>,
        grid: Grid,
        argument: T,
    ) -> Result<()> {
        let gpu = self.stream.gpu;
        if !gpu.launches_early() || (!gpu.records_early_launches && self.stream.is_capturing()?) {
            return self.launch(kernel, grid, argument);
        }
        let early = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        self.launch_with(&mut [early], kernel, grid, argument)
    }

    fn launch_with<T: CudaType + Copy + 'static>(
        &self,
        attributes: &mut [sys::CUlaunchAttribute],
        kernel: Kernel<T>,
        grid: Grid,
        mut argument: T,
    ) -> Result<()> {
        if grid.blocks == 0 {
            return Ok(());
        }
        let function = self.module.function(&kernel)?;
        let config = sys::CUlaunchConfig {
            gridDimX: u32::try_from(grid.blocks)?,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: grid.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: 0,
            hStream: self.stream.handle,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        let arguments = &mut [(&raw mut argument).cast()];
        // SAFETY: `function` checked that the parameter is a `T`, and the driver copies it before it
        // returns. The kernel writes device memory only, which no Rust reference points to.
        unsafe { sys::cuLaunchKernelEx(&config, function, arguments.as_mut_ptr(), null_mut()) }
            .result()
            .with_context(|| format!("cannot launch {}", kernel.name))
    }
}
