//! How the targets in `fuzz/` reach the operators: past the shim, so that a panic is not caught.

use anyhow::Result;
use tch::Tensor;

pub use crate::pair_function::{Op, Type};
use crate::torch::Call;
pub use crate::torch::Value;

/// Runs an operator. No argument has a default here.
pub fn call<'a>(name: &str, arguments: Vec<(&'a str, Value<'a>)>) -> Result<Vec<Tensor>> {
    let mut operators = crate::OPERATORS.iter().copied().flatten();
    let operator = operators.find(|operator| operator.schema.split('(').next() == Some(name));
    (operator.expect("an operator's name").run)(&Call::new(arguments))
}
