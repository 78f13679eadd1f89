//! CUDA source embedded in the library.

use std::fmt::Write;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::Declarations;
#[cfg(feature = "python")]
use super::files::FILES;

/// Kernels that compile together. A variant is one value for each setting, and compiles at first use.
#[derive(Clone, Copy)]
pub struct Program {
    /// In `kernels/`. Each includes the others that it needs, so only a walk has more than one.
    pub files: &'static [&'static str],
    /// Macros that the source reads, such as a key's width.
    pub settings: &'static [&'static str],
    /// Variants that between them reach every branch on a setting. The tests compile these.
    #[cfg_attr(not(feature = "python"), expect(dead_code))]
    pub samples: &'static [&'static [u32]],
    /// What Rust declares before the files: the results of `kernels!` and `shared_constants!`.
    pub declares: &'static [fn(&mut Declarations)],
}

/// Source that is written at run time. It comes before a program's files.
pub struct Generated {
    /// No other in the process has it.
    pub(super) number: u32,
    text: String,
}

impl Generated {
    pub fn new(text: String) -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        Self { number: MADE.fetch_add(1, Relaxed), text }
    }
}

impl Program {
    pub fn name(&self) -> String {
        self.files.join("+")
    }

    pub(super) fn declarations(&self) -> Declarations {
        let mut declarations = Declarations::default();
        self.declares.iter().for_each(|declare| declare(&mut declarations));
        declarations
    }

    pub(super) fn source(&self, variant: &[u32], generated: Option<&Generated>) -> String {
        assert_eq!(variant.len(), self.settings.len(), "settings of {}", self.name());
        let mut source = String::new();
        for (setting, value) in self.settings.iter().zip(variant) {
            let _ = writeln!(source, "#define {setting} {value}");
        }
        let _ = write!(source, "#include \"prelude.cuh\"\n{}", self.declarations());
        source.extend(generated.map(|it| &*it.text));
        self.files.iter().fold(source, |source, file| source + &format!("#include \"{file}\"\n"))
    }

    /// The machine code of each sample variant.
    #[cfg(feature = "python")]
    pub fn compile_samples(&self, architecture: u32) -> anyhow::Result<Vec<Vec<u8>>> {
        self.samples.iter().map(|variant| self.compile(variant, None, architecture)).collect()
    }

    #[cfg(feature = "python")]
    pub fn compile(
        &self,
        variant: &[u32],
        generated: Option<&Generated>,
        architecture: u32,
    ) -> anyhow::Result<Vec<u8>> {
        let target = super::nvrtc::Target::Cubin(architecture);
        super::nvrtc::compile(&self.source(variant, generated), FILES, target)
    }
}
