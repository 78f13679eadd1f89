//! The boundary with libtorch: how a call arrives, and how tensors become slices.

mod abi;
mod call;
mod tensor;

pub(crate) use abi::export_operators;
pub use abi::{
    IndexError, OperatorInfo, Request, announce_wait, current_stream, empty, empty_as, fill,
    is_deterministic,
};
pub use call::{Call, Operator, Value};
pub use tensor::{TensorExt, ensure_on, number};
