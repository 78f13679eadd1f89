//! The CUDA runtime: kernels compiled by NVRTC at first use, launched on torch's current stream.
//!
//! Nothing of CUDA is linked. The driver and NVRTC are opened only when a CUDA tensor arrives.

pub mod clear;
mod declare;
mod disk_cache;
mod files;
mod gate;
mod gpu;
mod mailbox;
mod nvrtc;
mod program;
mod stream;

pub use declare::{CudaType, Declarations, DevicePtr, Kernel};
pub(crate) use declare::{kernel_struct, kernels, shared_constants};
pub use gate::Gate;
pub use mailbox::{Mailbox, Post};
#[cfg(feature = "python")]
pub use nvrtc::version as nvrtc_version;
pub use program::{Generated, Program};
pub use stream::{Grid, Kernels, Stream};
