//! Compiling CUDA C++ with the NVRTC that torch's wheel brings.

use std::ffi::CString;

use anyhow::{Result, bail, ensure};
use cudarc::nvrtc::{result, sys};

/// What to compile to. The number is the compute capability, such as 90.
#[derive(Clone, Copy, Hash)]
pub enum Target {
    Cubin(u32),
    /// The driver compiles this further, for that architecture or any later one.
    Ptx(u32),
}

impl Target {
    pub fn options(self) -> [String; 3] {
        let architecture = match self {
            Self::Cubin(number) => format!("-arch=sm_{number}"),
            Self::Ptx(number) => format!("-arch=compute_{number}"),
        };
        // A fused multiply-add would round differently from the CPU at the radius.
        [architecture, "-std=c++17".into(), "--fmad=false".into()]
    }
}

pub fn version() -> Result<(i32, i32)> {
    ensure!(
        // SAFETY: this opens NVIDIA's library, whose initialisers are sound to run.
        unsafe { sys::is_culib_present() },
        "CUDA tensors need NVRTC (libnvrtc.so.12 or .13), which was not found. Torch's CUDA \
         wheels bring it: reinstall torch, or add the library's folder to LD_LIBRARY_PATH"
    );
    let (mut major, mut minor) = (0, 0);
    // SAFETY: both pointers are to locals.
    unsafe { sys::nvrtcVersion(&mut major, &mut minor) }.result()?;
    Ok((major, minor))
}

/// Machine code where this NVRTC knows the GPU, and otherwise PTX for the newest one before it.
pub fn target_for(architecture: u32) -> Result<Target> {
    let (major, minor) = version()?;
    let mut count = 0;
    // SAFETY: the pointer is to a local.
    unsafe { sys::nvrtcGetNumSupportedArchs(&mut count) }.result()?;
    let mut known = vec![0; count as usize];
    // SAFETY: the vector has room for the count just reported.
    unsafe { sys::nvrtcGetSupportedArchs(known.as_mut_ptr()) }.result()?;
    match known.iter().map(|&number| number as u32).filter(|&number| number <= architecture).max() {
        Some(number) if number == architecture => Ok(Target::Cubin(number)),
        Some(number) => Ok(Target::Ptx(number)),
        None => bail!(
            "NVRTC {major}.{minor} cannot compile for sm_{architecture}: install a torch whose \
             CUDA version supports this GPU"
        ),
    }
}

/// An image that `cuModuleLoadData` takes.
pub fn compile(source: &str, target: Target) -> Result<Vec<u8>> {
    let (major, minor) = version()?;
    let source = CString::new(source)?;
    let compilation = Compilation(result::create_program(&source, None)?);
    // SAFETY: the program is live, and so is its source.
    if let Err(error) = unsafe { result::compile_program(compilation.0, &target.options()) } {
        bail!("NVRTC {major}.{minor} failed with {error}:\n{}", compilation.log()?);
    }
    match target {
        Target::Cubin(_) => compilation.cubin(),
        Target::Ptx(_) => {
            // SAFETY: the program is live and compiled.
            Ok(bytemuck::cast_slice(&unsafe { result::get_ptx(compilation.0) }?).to_vec())
        }
    }
}

struct Compilation(sys::nvrtcProgram);

impl Compilation {
    fn log(&self) -> Result<String> {
        // SAFETY: the program is live.
        let log = unsafe { result::get_program_log(self.0) }?;
        Ok(String::from_utf8_lossy(bytemuck::cast_slice(&log)).replace('\0', ""))
    }

    fn cubin(&self) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the program is live, and the pointer is to a local.
        unsafe { sys::nvrtcGetCUBINSize(self.0, &mut size) }.result()?;
        let mut image = vec![0u8; size];
        // SAFETY: the vector has the size just reported.
        unsafe { sys::nvrtcGetCUBIN(self.0, image.as_mut_ptr().cast()) }.result()?;
        Ok(image)
    }
}

impl Drop for Compilation {
    fn drop(&mut self) {
        // SAFETY: this is the program's only owner.
        let _ = unsafe { result::destroy_program(self.0) };
    }
}
