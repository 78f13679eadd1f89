//! What the fuzz targets share. A target fails by a panic, a timeout or AddressSanitizer's report.

pub mod cloud;
pub mod map;

use arbitrary::Arbitrary;
pub use spatial_hash::fuzzing::Value;
use tch::{Kind, Tensor};

/// Runs an operator on all its arguments. A refusal is `None`; an internal error is a fault.
pub fn call(operator: &str, arguments: Vec<(&str, Value)>) -> Option<Vec<Tensor>> {
    let results = spatial_hash::fuzzing::call(operator, arguments);
    let check = |message: String| {
        let is_fault = message.contains("internal error") || message.contains("is missing or has");
        assert!(!is_fault, "{operator}: {message}");
    };
    results.inspect_err(|error| check(format!("{error:#}"))).ok()
}

pub fn tensor(tensor: &Tensor) -> Value<'static> {
    Value::Tensor(tensor.shallow_clone())
}

pub fn integers(tensor: &Tensor) -> Vec<i64> {
    tensor.to_kind(Kind::Int64).flatten(0, -1).try_into().unwrap()
}

/// What a damaged file may do to a tensor of 32-bit words.
#[derive(Arbitrary, Debug)]
pub enum Damage {
    Word {
        at: u16,
        value: i32,
    },
    /// Small numbers pass for rows and links, which large ones seldom do.
    SmallWord {
        at: u16,
        value: u8,
        high_bit: bool,
    },
    Run {
        at: u16,
        length: u16,
        value: i32,
    },
    Bytes {
        at: u16,
        words: Vec<i32>,
    },
    Copy {
        from: u16,
        at: u16,
        length: u8,
    },
}

impl Damage {
    pub fn apply(&self, tensor: &Tensor) {
        let mut words: Vec<i32> = tensor.try_into().unwrap();
        let count = words.len().max(1);
        let (at, new) = match *self {
            Self::Word { at, value } => (at, vec![value]),
            Self::SmallWord { at, value, high_bit } => {
                (at, vec![i32::from(value) | i32::from(high_bit) << 31])
            }
            Self::Run { at, length, value } => (at, vec![value; count.min(length.into())]),
            Self::Bytes { at, ref words } => (at, words.clone()),
            Self::Copy { from, at, length } => (
                at,
                words.iter().skip(from as usize % count).take(length.into()).copied().collect(),
            ),
        };
        words.iter_mut().skip(at as usize % count).zip(new).for_each(|(word, new)| *word = new);
        tensor.shallow_clone().copy_(&Tensor::from_slice(&words));
    }
}
