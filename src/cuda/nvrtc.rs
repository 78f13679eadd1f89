//! Compiling CUDA C++ with the NVRTC that torch's wheel brings.
//!
//! cudarc's own binding is not used: it opens a system toolkit's `libnvrtc.so` before torch's.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use libloading::os::unix::{Library, RTLD_LAZY};

/// What to compile to. The number is the compute capability, such as 90.
#[derive(Clone, Copy, Hash)]
pub enum Target {
    Cubin(u32),
    /// The driver compiles this further, for that architecture or any later one.
    Ptx(u32),
}

impl Target {
    pub fn options(self) -> [String; 4] {
        let architecture = match self {
            Self::Cubin(number) => format!("-arch=sm_{number}"),
            Self::Ptx(number) => format!("-arch=compute_{number}"),
        };
        // A fused multiply-add would round differently from the CPU at the radius.
        [architecture, "-std=c++17".into(), "--fmad=false".into(), "--device-int128".into()]
    }
}

type Handle = *mut c_void;
type Texts = *const *const c_char;

/// The copy that torch has loaded or, in a program that has none yet, the first on the path.
fn library() -> Result<&'static Library> {
    static LIBRARY: OnceLock<Library> = OnceLock::new();
    if let Some(library) = LIBRARY.get() {
        return Ok(library);
    }
    let open = |flags| {
        let mut names = ["libnvrtc.so.13", "libnvrtc.so.12"].into_iter();
        // SAFETY: this opens NVIDIA's library, whose initialisers are sound to run.
        names.find_map(|name| unsafe { Library::open(Some(name), RTLD_LAZY | flags) }.ok())
    };
    let library = open(libc::RTLD_NOLOAD).or_else(|| open(0)).context(
        "CUDA tensors need NVRTC (libnvrtc.so.12 or .13), which was not found. Torch's CUDA \
         wheels bring it: reinstall torch, or add the library's folder to LD_LIBRARY_PATH",
    )?;
    Ok(LIBRARY.get_or_init(|| library))
}

/// Calls a function of `nvrtc.h`. The caller vouches for its parameters' types, and its arguments.
macro_rules! call {
    ($name:expr, $($argument:expr => $type:ty),*) => {{
        let function = library()?.get::<unsafe extern "C" fn($($type),*) -> c_int>($name)?;
        match function($($argument),*) {
            0 => Ok(()),
            code => Err(anyhow::anyhow!("{} failed with code {code}", $name)),
        }
    }};
}

pub fn version() -> Result<(i32, i32)> {
    let (mut major, mut minor) = (0, 0);
    // SAFETY: both pointers are to locals.
    unsafe { call!("nvrtcVersion", &mut major => *mut c_int, &mut minor => *mut c_int) }?;
    Ok((major, minor))
}

/// Machine code where this NVRTC knows the GPU, and otherwise PTX for the newest one before it.
pub fn target_for(architecture: u32) -> Result<Target> {
    let (major, minor) = version()?;
    let mut count = 0;
    // SAFETY: the pointer is to a local.
    unsafe { call!("nvrtcGetNumSupportedArchs", &mut count => *mut c_int) }?;
    let mut known = vec![0; count as usize];
    // SAFETY: the vector has room for the count just reported.
    unsafe { call!("nvrtcGetSupportedArchs", known.as_mut_ptr() => *mut c_int) }?;
    match known.iter().map(|&number| number as u32).filter(|&number| number <= architecture).max() {
        Some(number) if number == architecture => Ok(Target::Cubin(number)),
        Some(number) => Ok(Target::Ptx(number)),
        None => bail!(
            "NVRTC {major}.{minor} cannot compile for sm_{architecture}: install a torch whose \
             CUDA version supports this GPU"
        ),
    }
}

/// An image that the driver loads. `headers` are the names and texts that `#include` finds.
pub fn compile(source: &str, headers: &[(&str, &str)], target: Target) -> Result<Vec<u8>> {
    let (major, minor) = version()?;
    let compilation = Compilation::new(source, headers)?;
    let options = CTexts::new(target.options().iter().map(String::as_str))?;
    // SAFETY: the program is live, and so are the options.
    let status = unsafe {
        call!("nvrtcCompileProgram",
            compilation.0 => Handle, options.count() => c_int, options.as_ptr() => Texts)
    };
    ensure!(
        status.is_ok(),
        "NVRTC {major}.{minor} failed:\n{}",
        CStr::from_bytes_until_nul(&compilation.output("ProgramLog")?)?.to_string_lossy()
    );
    compilation.output(match target {
        Target::Cubin(_) => "CUBIN",
        Target::Ptx(_) => "PTX",
    })
}

/// An array of C strings.
struct CTexts {
    pointers: Vec<*const c_char>,
    _texts: Vec<CString>,
}

impl CTexts {
    fn new<'a>(texts: impl Iterator<Item = &'a str>) -> Result<Self> {
        let texts = texts.map(CString::new).collect::<Result<Vec<_>, _>>()?;
        Ok(Self { pointers: texts.iter().map(|text| text.as_ptr()).collect(), _texts: texts })
    }

    fn count(&self) -> c_int {
        self.pointers.len() as c_int
    }

    fn as_ptr(&self) -> Texts {
        self.pointers.as_ptr()
    }
}

struct Compilation(Handle);

impl Compilation {
    fn new(source: &str, headers: &[(&str, &str)]) -> Result<Self> {
        let (source, mut handle) = (CString::new(source)?, std::ptr::null_mut());
        let names = CTexts::new(headers.iter().map(|header| header.0))?;
        let texts = CTexts::new(headers.iter().map(|header| header.1))?;
        // SAFETY: every text is live, and NVRTC copies them.
        unsafe {
            call!("nvrtcCreateProgram", &mut handle => *mut Handle,
                source.as_ptr() => *const c_char, c"program".as_ptr() => *const c_char,
                names.count() => c_int, texts.as_ptr() => Texts, names.as_ptr() => Texts)
        }?;
        Ok(Self(handle))
    }

    /// `kind` is `CUBIN`, `PTX` or `ProgramLog`.
    fn output(&self, kind: &str) -> Result<Vec<u8>> {
        let (mut size, name) = (0, format!("nvrtcGet{kind}"));
        // SAFETY: the program is live, and the pointer is to a local.
        unsafe { call!(&format!("{name}Size"), self.0 => Handle, &mut size => *mut usize) }?;
        let mut bytes = vec![0; size];
        // SAFETY: the vector has the size just reported.
        unsafe { call!(&name, self.0 => Handle, bytes.as_mut_ptr() => *mut u8) }?;
        Ok(bytes)
    }
}

impl Drop for Compilation {
    fn drop(&mut self) {
        // SAFETY: this is the program's only owner.
        let mut destroy = || unsafe { call!("nvrtcDestroyProgram", &mut self.0 => *mut Handle) };
        let _: Result<()> = destroy();
    }
}
