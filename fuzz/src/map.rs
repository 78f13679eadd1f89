//! A map, and the calls that are made on it.

use arbitrary::Arbitrary;
use tch::{Device, Kind, Tensor};

use crate::{Value, call, tensor};

#[derive(Arbitrary, Debug)]
pub struct Shape {
    capacity: u8,
    key_dim: u8,
    dtype: u8,
    slab: bool,
}

/// Keys by number, so that batches meet each other's keys.
#[derive(Arbitrary, Debug)]
pub enum Batch {
    Listed(Vec<i16>),
    Stepped { first: i16, step: i8, count: u8, repeats: u8 },
}

impl Batch {
    pub fn numbers(&self) -> Vec<i16> {
        match *self {
            Self::Listed(ref numbers) => numbers.clone(),
            Self::Stepped { first, step, count, repeats } => {
                let number = |i| first.wrapping_add(i * i16::from(step));
                let numbers: Vec<i16> = (0..count.into()).map(number).collect();
                // The longest is long enough to be shared among threads.
                numbers.repeat(if repeats == u8::MAX { 40 } else { 1 + repeats as usize % 3 })
            }
        }
    }
}

#[derive(Arbitrary, Debug)]
pub enum Operation {
    Insert(Batch),
    Find(Batch),
    Erase(Batch),
    Reserve(u8),
    Clear,
}

pub struct Map {
    pub table: Tensor,
    pub key_buffer: Tensor,
}

impl Map {
    pub fn new(shape: &Shape) -> Self {
        let kind = [Kind::Int16, Kind::Int, Kind::Int64][shape.dtype as usize % 3];
        let arguments = vec![
            ("fresh", Value::Tensor(Tensor::empty(0, (kind, Device::Cpu)))),
            ("capacity", Value::Int(shape.capacity.into())),
            ("key_dim", Value::Int(i64::from(shape.key_dim) % 6 + 1)),
            ("backend", Value::Str(if shape.slab { b"slab" } else { b"flat" })),
        ];
        Self::of(call("_hashmap_create", arguments).unwrap())
    }

    fn of(results: Vec<Tensor>) -> Self {
        let [table, key_buffer] = results.try_into().unwrap();
        Self { table, key_buffer }
    }

    pub fn capacity(&self) -> i64 {
        self.key_buffer.size()[0]
    }

    pub fn keys(&self, numbers: &[i16]) -> Tensor {
        let key_dim = self.key_buffer.size()[1];
        // The first element is the number itself, so distinct numbers give distinct keys.
        let key = |&number: &i16| (0..key_dim).map(move |axis| i64::from(number) << (9 * axis));
        let elements: Vec<i64> = numbers.iter().flat_map(key).collect();
        Tensor::from_slice(&elements).view([-1, key_dim]).to_kind(self.key_buffer.kind())
    }

    pub fn call(&self, operator: &str, mut others: Vec<(&str, Value)>) -> Option<Vec<Tensor>> {
        others.extend([("table", tensor(&self.table)), ("key_buffer", tensor(&self.key_buffer))]);
        call(operator, others)
    }

    /// The results of the operator. Reserve and clear have none.
    pub fn apply(&mut self, operation: &Operation) -> Vec<Tensor> {
        let keys = |batch: &Batch| ("keys", Value::Tensor(self.keys(&batch.numbers())));
        let results = match operation {
            Operation::Insert(batch) => self.call(
                "hashmap_insert",
                vec![
                    keys(batch),
                    ("value_buffer", Value::None),
                    ("values", Value::None),
                    ("mask", Value::None),
                ],
            ),
            Operation::Find(batch) => self.call("hashmap_find", vec![keys(batch)]),
            Operation::Erase(batch) => {
                self.call("hashmap_erase", vec![keys(batch), ("mask", Value::None)])
            }
            Operation::Clear => self.call("hashmap_clear", vec![]),
            Operation::Reserve(half) => {
                let capacity = ("capacity", Value::Int(2 * i64::from(*half)));
                *self = Self::of(self.call("_hashmap_reserve", vec![capacity]).unwrap());
                Some(vec![])
            }
        };
        results.unwrap()
    }
}
