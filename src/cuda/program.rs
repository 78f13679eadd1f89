//! CUDA source embedded in the library.

use std::fmt::Write;

/// Kernels that compile together. A variant is one value for each setting, and compiles at first use.
pub struct Program {
    pub name: &'static str,
    /// Macros that the source reads, such as a key's width.
    pub settings: &'static [&'static str],
    /// Variants that between them reach every branch on a setting. The tests compile these.
    #[cfg_attr(not(feature = "python"), expect(dead_code))]
    pub samples: &'static [&'static [u32]],
    /// The shared constants and structs, which come before the files.
    pub declarations: fn() -> String,
    /// From [`kernel_files`]. They are joined in order: NVRTC has no `#include` path.
    pub files: &'static [(&'static str, &'static str)],
}

/// Embeds files of `kernels/`, each with its name.
macro_rules! kernel_files {
    ($($path:literal),* $(,)?) => {
        &[$(($path, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $path)))),*]
    };
}
pub(crate) use kernel_files;

const PRELUDE: &[(&str, &str)] = kernel_files!["prelude.cuh"];

impl Program {
    pub(super) fn source(&self, variant: &[u32]) -> String {
        assert_eq!(variant.len(), self.settings.len(), "settings of {}", self.name);
        let mut source = String::new();
        for (setting, value) in self.settings.iter().zip(variant) {
            let _ = writeln!(source, "#define {setting} {value}");
        }
        let declarations = (self.declarations)();
        let declarations = [("declarations", declarations.as_str())];
        for (path, text) in PRELUDE.iter().chain(&declarations).chain(self.files) {
            let _ = writeln!(source, "#line 1 \"kernels/{path}\"\n{text}");
        }
        source
    }

    /// The machine code of each sample variant.
    #[cfg(feature = "python")]
    pub fn compile_samples(&self, architecture: u32) -> anyhow::Result<Vec<Vec<u8>>> {
        let target = super::nvrtc::Target::Cubin(architecture);
        let compile = |variant: &&[u32]| super::nvrtc::compile(&self.source(variant), &[], target);
        self.samples.iter().map(compile).collect()
    }
}
