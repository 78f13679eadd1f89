//! An operator, and the arguments of one call to it.

use anyhow::{Context, Result};
use tch::Tensor;

/// What the shim registers as `torch.ops.spatial_hash.<name>`, for CPU and CUDA.
pub struct Operator {
    /// In torch's schema language. Every result is a tensor, and none aliases an argument.
    pub schema: &'static str,
    /// Whether the host waits for the device, which keeps the operator out of CUDA graphs.
    pub waits: bool,
    pub run: fn(&Call) -> Result<Vec<Tensor>>,
}

impl Operator {
    /// The name that users know, without the underscore and the version of a private operator.
    pub fn name(&self) -> &'static str {
        let name = self.schema.split('(').next().unwrap_or_default();
        name.trim_start_matches('_').trim_end_matches("_v2")
    }
}

pub enum Value<'a> {
    None,
    Tensor(Tensor),
    /// Also a `SymInt`, and a `ScalarType` by its code.
    Int(i64),
    Float(f64),
    Bool(bool),
    Str(&'a [u8]),
    IntList(&'a [i64]),
    FloatList(&'a [f64]),
}

/// The arguments of a call, by their names in the schema.
pub struct Call<'a> {
    arguments: Vec<(&'a str, Value<'a>)>,
}

impl<'a> Call<'a> {
    pub(crate) fn new(arguments: Vec<(&'a str, Value<'a>)>) -> Self {
        Self { arguments }
    }

    pub fn get<T: FromValue<'a>>(&'a self, name: &str) -> Result<T> {
        self.find(name).with_context(|| format!("{name} is missing or has the wrong type"))
    }

    /// A tensor that not every schema has. It makes no error, whose backtrace would be slow.
    pub fn optional(&'a self, name: &str) -> Option<&'a Tensor> {
        self.find(name)
    }

    fn find<T: FromValue<'a>>(&'a self, name: &str) -> Option<T> {
        let (_, value) = self.arguments.iter().find(|(declared, _)| *declared == name)?;
        T::from_value(value)
    }
}

/// A Rust type that an argument can be read as.
pub trait FromValue<'a>: Sized {
    fn from_value(value: &'a Value<'a>) -> Option<Self>;
}

macro_rules! from_value {
    ($($type:ty: $pattern:pat => $result:expr,)*) => {$(
        impl<'a> FromValue<'a> for $type {
            #[allow(unreachable_patterns)]
            fn from_value(value: &'a Value<'a>) -> Option<Self> {
                match value {
                    $pattern => Some($result),
                    _ => None,
                }
            }
        }
    )*};
}

from_value! {
    &'a Value<'a>: any => any,
    &'a Tensor: Value::Tensor(tensor) => tensor,
    i64: Value::Int(integer) => *integer,
    f64: Value::Float(real) => *real,
    bool: Value::Bool(flag) => *flag,
    &'a str: Value::Str(bytes) => std::str::from_utf8(bytes).ok()?,
    &'a [i64]: Value::IntList(list) => list,
    &'a [f64]: Value::FloatList(list) => list,
}

impl<'a, T: FromValue<'a>> FromValue<'a> for Option<T> {
    fn from_value(value: &'a Value<'a>) -> Option<Self> {
        match value {
            Value::None => Some(None),
            _ => T::from_value(value).map(Some),
        }
    }
}
