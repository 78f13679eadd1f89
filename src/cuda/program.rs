//! CUDA source embedded in the library.

use std::fmt::Write;

use super::Declarations;
#[cfg(feature = "python")]
use super::files::FILES;

/// Kernels that compile together. A variant is one value for each setting, and compiles at first use.
pub struct Program {
    /// In `kernels/`. It includes the other files that it needs.
    pub file: &'static str,
    /// Macros that the source reads, such as a key's width.
    pub settings: &'static [&'static str],
    /// Variants that between them reach every branch on a setting. The tests compile these.
    #[cfg_attr(not(feature = "python"), expect(dead_code))]
    pub samples: &'static [&'static [u32]],
    /// What Rust declares before the file: the results of `kernels!` and `shared_constants!`.
    pub declares: &'static [fn(&mut Declarations)],
}

impl Program {
    pub(super) fn declarations(&self) -> Declarations {
        let mut declarations = Declarations::default();
        self.declares.iter().for_each(|declare| declare(&mut declarations));
        declarations
    }

    pub(super) fn source(&self, variant: &[u32]) -> String {
        assert_eq!(variant.len(), self.settings.len(), "settings of {}", self.file);
        let mut source = String::new();
        for (setting, value) in self.settings.iter().zip(variant) {
            let _ = writeln!(source, "#define {setting} {value}");
        }
        let (declarations, file) = (self.declarations(), self.file);
        source + &format!("#include \"prelude.cuh\"\n{declarations}#include \"{file}\"\n")
    }

    /// The machine code of each sample variant.
    #[cfg(feature = "python")]
    pub fn compile_samples(&self, architecture: u32) -> anyhow::Result<Vec<Vec<u8>>> {
        let target = super::nvrtc::Target::Cubin(architecture);
        let compile =
            |variant: &&[u32]| super::nvrtc::compile(&self.source(variant), FILES, target);
        self.samples.iter().map(compile).collect()
    }
}
