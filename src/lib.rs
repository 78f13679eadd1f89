//! Hash maps and spatial-hash neighbour search as PyTorch operators.
//!
//! Loading this library registers the operators; `docs/architecture.md` is the map of the code.

mod cpu;
mod cuda;
#[cfg(feature = "python")]
mod python;
mod torch;

/// Every structure's operators.
const OPERATORS: &[&[torch::Operator]] = &[];

/// Every CUDA program, so that a machine with no GPU can still compile them all.
#[cfg(feature = "python")]
const PROGRAMS: &[&cuda::Program] = &[];
