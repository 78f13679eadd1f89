//! The little that Python needs beside `torch.ops`. No tensor passes through here.

#[pyo3::pymodule(name = "_native")]
mod native {
    use anyhow::{Context, Result};
    use pyo3::prelude::*;

    /// `(base, slope)` of a map's table length, `base + 2 * (slope * capacity // 64)`.
    #[pyfunction]
    fn table_length_terms(backend: &str, key_dtype: &str, key_dim: i64) -> Result<(usize, usize)> {
        crate::hashmap::table_length_terms(backend, key_dtype, key_dim)
    }

    /// `(major, minor)` of the NVRTC that compiles the kernels.
    #[pyfunction]
    fn nvrtc_version() -> Result<(i32, i32)> {
        crate::cuda::nvrtc_version()
    }

    /// The names of the CUDA programs.
    #[pyfunction]
    fn cuda_programs() -> Vec<String> {
        crate::programs().map(|program| program.name()).collect()
    }

    /// How many reals and how many integers a program gives.
    #[pyfunction]
    fn pair_function_outputs(program: &str) -> Result<(usize, usize)> {
        crate::pair_function::outputs(program)
    }

    /// Compiles a user's function, or one of its derivatives, as `compile_cuda_program` does.
    #[pyfunction]
    fn compile_pair_function(
        program: &str,
        reduce: &str,
        order: usize,
        is_periodic: bool,
        architecture: u32,
    ) -> Result<Vec<Vec<u8>>> {
        crate::pair_function::compile(program, reduce, order, is_periodic, architecture)
    }

    /// Compiles a program's sample variants for `sm_<architecture>`. Needs NVRTC, but no GPU.
    #[pyfunction]
    fn compile_cuda_program(name: &str, architecture: u32) -> Result<Vec<Vec<u8>>> {
        let program = crate::programs().find(|program| program.name() == name);
        program
            .with_context(|| format!("no CUDA program is named {name:?}"))?
            .compile_samples(architecture)
    }
}
