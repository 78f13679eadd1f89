//! One GPU: its context, and the modules loaded into it. All of it lasts as long as the process.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::ffi::CString;
use std::ptr::null_mut;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys::{CUdevice_attribute as Attribute, CUstreamCaptureMode};
use cudarc::driver::{result, sys};

use super::nvrtc::{self, Target};
use super::{CudaType, Declarations, Generated, Kernel, Program, disk_cache};

const OLDEST_ARCHITECTURE: u32 = 75;

/// A driver handle.
#[derive(Clone, Copy)]
struct Handle<T>(T);
// SAFETY: the driver lets any thread use a context, module or function, and these are never freed.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// By the number of the generated source, and then by the settings.
type Variants = BTreeMap<Option<u32>, BTreeMap<Vec<u32>, &'static Module>>;

pub struct Gpu {
    device: sys::CUdevice,
    context: Handle<sys::CUcontext>,
    target: Target,
    pub multiprocessors: usize,
    /// Whether the driver can record an early launch in a graph, as it can from CUDA 12.3 on.
    pub records_early_launches: bool,
    programs: Mutex<BTreeMap<&'static [&'static str], Variants>>,
}

impl Gpu {
    pub fn get(index: usize) -> Result<&'static Self> {
        static GPUS: Mutex<BTreeMap<usize, &Gpu>> = Mutex::new(BTreeMap::new());
        let mut gpus = lock(&GPUS);
        if let Some(gpu) = gpus.get(&index) {
            return Ok(gpu);
        }
        let gpu = Box::leak(Box::new(Self::open(index)?));
        Ok(gpus.entry(index).or_insert(gpu))
    }

    fn open(index: usize) -> Result<Self> {
        // SAFETY: this opens NVIDIA's library, whose initialisers are sound to run.
        let present = unsafe { sys::is_culib_present() };
        ensure!(present, "the NVIDIA driver (libcuda.so.1) was not found");
        result::init()?;
        let device = result::device::get(index as i32)?;
        // SAFETY: the device handle came from the driver.
        let attribute =
            |which| unsafe { result::device::get_attribute(device, which) }.map(|v| v as u32);
        let architecture = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        ensure!(
            architecture >= OLDEST_ARCHITECTURE,
            "the GPU must be sm_{OLDEST_ARCHITECTURE} or newer, got sm_{architecture}"
        );
        let target = match std::env::var("SPATIAL_HASH_CUDA_ARCH") {
            Ok(forced) => Target::Ptx(forced.parse().with_context(|| {
                format!("SPATIAL_HASH_CUDA_ARCH must be a number such as 75, got {forced:?}")
            })?),
            Err(_) => nvrtc::target_for(architecture)?,
        };
        let mut driver = 0;
        // SAFETY: the pointer is to a local.
        unsafe { sys::cuDriverGetVersion(&mut driver) }.result()?;
        Ok(Self {
            records_early_launches: driver >= 12030,
            device,
            // SAFETY: the device handle came from the driver. Torch uses this same context.
            context: Handle(unsafe { result::primary_ctx::retain(device) }?),
            target,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
                as usize,
            programs: Mutex::default(),
        })
    }

    /// Whether kernels are compiled with the wait that an early launch needs.
    pub fn launches_early(&self) -> bool {
        matches!(self.target, Target::Cubin(90..) | Target::Ptx(90..))
    }

    /// A thread on which torch has only reused cached memory has no current context yet. Any other
    /// context of this GPU, such as a green one, stays.
    pub fn bind_to_thread(&self) -> Result<()> {
        let mut device = -1;
        // SAFETY: the pointer is to a local, which stays as it is if there is no context.
        let _ = unsafe { sys::cuCtxGetDevice(&mut device) };
        if device != self.device {
            // SAFETY: the context is retained for good.
            unsafe { result::ctx::set_current(self.context.0) }?;
        }
        Ok(())
    }

    pub fn module(
        &self,
        program: &Program,
        variant: &[u32],
        generated: Option<&Generated>,
    ) -> Result<&'static Module> {
        let mut programs = lock(&self.programs);
        let variants = programs
            .entry(program.files)
            .or_default()
            .entry(generated.map(|it| it.number))
            .or_default();
        if let Some(module) = variants.get(variant) {
            return Ok(module);
        }
        let image =
            disk_cache::compile(&program.name(), &program.source(variant, generated), self.target)?;
        let (mut handle, image) = (null_mut(), image.leak().as_ptr().cast());
        // SAFETY: the image is a whole cubin or NUL-terminated PTX, and is never freed.
        despite_capture(|| unsafe {
            let (options, values) = (null_mut(), null_mut());
            sys::cuLibraryLoadData(&mut handle, image, null_mut(), values, 0, options, values, 0)
        })?;
        let (handle, declarations) = (Handle(handle), program.declarations());
        let module =
            Box::leak(Box::new(Module { handle, declarations, functions: Mutex::default() }));
        Ok(variants.entry(variant.to_vec()).or_insert(module))
    }
}

/// What the driver calls a library. Unlike its modules, it serves every context.
pub struct Module {
    handle: Handle<sys::CUlibrary>,
    declarations: Declarations,
    /// By name and type of argument.
    functions: Mutex<BTreeMap<(&'static str, TypeId), Handle<sys::CUfunction>>>,
}

impl Module {
    pub fn function<T: CudaType + 'static>(&self, kernel: &Kernel<T>) -> Result<sys::CUfunction> {
        let (mut functions, key) = (lock(&self.functions), (kernel.name, TypeId::of::<T>()));
        if let Some(function) = functions.get(&key) {
            return Ok(function.0);
        }
        let prototype = kernel.prototype();
        ensure!(self.declarations.has(&prototype), "internal error: the program lacks {prototype}");
        let (mut kernel, c_name) = (null_mut(), CString::new(kernel.name)?);
        // SAFETY: the library is never unloaded.
        despite_capture(|| unsafe {
            sys::cuLibraryGetKernel(&mut kernel, self.handle.0, c_name.as_ptr())
        })?;
        // A launch takes a kernel in place of a function, and runs it in the stream's context.
        let function = kernel.cast();
        functions.insert(key, Handle(function));
        Ok(function)
    }
}

/// A kernel's first use may fall inside a graph capture, whose default mode forbids loading code
/// and pinning memory.
pub(super) fn despite_capture(load: impl FnOnce() -> sys::CUresult) -> Result<()> {
    let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
    // SAFETY: the pointer is to a local.
    let mut exchange_mode =
        || unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result();
    exchange_mode()?;
    let loaded = load();
    exchange_mode()?;
    Ok(loaded.result()?)
}
