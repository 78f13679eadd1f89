//! A pass as CUDA C++, for `kernels/pair_function/reduce.cu`. Its text is made of our own words and
//! of numbers, never of the program's.

mod compiled;
mod interpreted;

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use tch::{Device, Kind, Tensor};

use super::graph::*;
use super::ops::Type;
use super::plan::{Pass, Reduce};
use super::tables::Tables;
use crate::cuda::{DevicePtr, Generated, kernel_struct, shared_constants};
use crate::torch::{TensorExt, empty, is_deterministic};
use crate::walk::cuda::sink;
use crate::walk::{Source, Space, Walk};

/// The time to compile grows much faster than a function, so a longer one is interpreted. An output
/// counts as several nodes.
const MAX_NODES_COMPILED: usize = 4096;
/// The most bytes of an interpreter's registers, unless one block needs more.
const MAX_SCRATCH: usize = 1 << 28;

shared_constants! {
    /// How the parameters' gradients are summed. Fixed point needs the largest term first.
    const SUM_FLOATS: u32 = 0;
    const FIND_LARGEST: u32 = 1;
    const SUM_FIXED_POINT: u32 = 2;
    /// Each of its two words has room for 2³⁶ terms.
    const FIXED_POINT_BITS: u32 = 27;
}

kernel_struct! {
    pub struct ReducePairs: constants {
        inputs: [DevicePtr<u8>; TABLES],
        results: [DevicePtr<u8>; TABLES],
        /// For each parameter a float64 sum, or else its largest term and two words of fixed point.
        param_sums: DevicePtr<u64>,
        /// For an interpreter, with each register of all threads side by side.
        instructions: DevicePtr<u32>,
        registers: DevicePtr<u64>,
        summing: u32,
    }
}

sink!(ReducePairs, "reduce_pairs" in "pair_function/reduce.cu", splits: false);

pub struct Code {
    pub generated: Generated,
    /// Both are empty unless it is interpreted.
    instructions: Vec<i32>,
    registers: usize,
    uploaded: Mutex<HashMap<Device, Tensor>>,
}

impl Code {
    pub fn of(pass: &Pass) -> Self {
        let (parts, instructions, registers) = match pass.nodes.len() + 8 * pass.outputs.len() {
            ..=MAX_NODES_COMPILED => (compiled::parts(pass), vec![], 0),
            _ => interpreted::parts(pass),
        };
        let ([before, each, after], bits) = (parts, if pass.is_double { 64 } else { 32 });
        let is_long = pass.nodes.len() > 64;
        let text = format!(
            "using Number = f{bits};\nconstexpr bool IS_LONG = {is_long};\n\
             DEVICE i64 checked(i64 index, i64 size);\n\
             template <class Job> DEVICE void run_job(Job& job) {{\nbool is_first = true;\n{before}\
             job.for_each_pair([&](const typename Job::Pair& pair) {{\n{each}is_first = false;\n}});\n\
             {after}}}\n"
        );
        Self {
            generated: Generated::new(text),
            instructions,
            registers,
            uploaded: Mutex::default(),
        }
    }

    /// The first use on a device waits for the copy.
    fn instructions_on(&self, device: Device) -> Result<DevicePtr<u32>> {
        let mut uploaded = self.uploaded.lock().unwrap_or_else(PoisonError::into_inner);
        if !self.instructions.is_empty() && !uploaded.contains_key(&device) {
            uploaded.insert(device, Tensor::f_from_slice(&self.instructions)?.f_to_device(device)?);
        }
        Ok(DevicePtr::of_optional(uploaded.get(&device)))
    }
}

pub fn run(walk: &Walk<impl Source, impl Space>, pass: &Pass, tables: &Tables) -> Result<()> {
    let mut results = [DevicePtr::NULL; TABLES];
    for (result, own) in results.iter_mut().zip(&tables.layout) {
        *result =
            DevicePtr::<u8>::of(&tables.floats).offset(own.start * tables.floats.element_bytes());
    }
    (results[INTEGER_RESULT], results[WINNERS]) =
        (DevicePtr::of(&tables.integers), DevicePtr::of(&tables.winners));
    let inputs = tables.inputs.each_ref().map(|input| DevicePtr::of_optional(input.as_ref()));
    let (code, device) = (pass.on_gpu(), tables.floats.device());
    let (instructions, each) = (code.instructions_on(device)?, code.registers);
    let threads =
        (each > 0).then(|| (MAX_SCRATCH / 8 / each).min(8 * walk.query_count()) / 128 * 128 + 128);
    let scratch =
        threads.map(|threads| empty(&[each, threads], Kind::Int64, device)).transpose()?;
    let registers = DevicePtr::of_optional(scratch.as_ref());
    let launch = |param_sums, summing| {
        let sink = ReducePairs { inputs, results, param_sums, instructions, registers, summing };
        walk.launch_with(&code.generated, sink, threads)
    };
    if !pass.sums_params() {
        return launch(DevicePtr::NULL, SUM_FLOATS);
    }

    let own = &tables.layout[PARAMS];
    let words = if is_deterministic() { 3 } else { 1 };
    let mut sums = Tensor::f_zeros([own.len() as i64, words], (Kind::Double, device))?;
    if words == 1 {
        launch(DevicePtr::of(&sums), SUM_FLOATS)?;
    } else {
        launch(DevicePtr::of(&sums), FIND_LARGEST)?;
        launch(DevicePtr::of(&sums), SUM_FIXED_POINT)?;
        let unit = Tensor::from(0.5f64.powi(FIXED_POINT_BITS as i32));
        let word =
            |number| sums.f_view_dtype(Kind::Int64)?.f_select(1, number)?.f_to_kind(Kind::Double);
        let steps = word(2)?.f_mul(&unit)?.f_add(&word(1)?)?;
        sums = steps.f_mul(&unit)?.f_mul(&sums.f_select(1, 0)?)?;
    }
    Ok(tables
        .floats
        .f_narrow(0, own.start as i64, own.len() as i64)?
        .f_copy_(&sums.f_view([-1])?)?)
}

fn type_name(node: Node) -> &'static str {
    if node.gives() == Type::Real { "Number" } else { "i64" }
}

/// Takes a pair's `term` into a `sum`. With an extreme, `winner` then gets the pair's `id`.
fn accumulation(pass: &Pass, [sum, term, winner, id]: [&str; 4]) -> String {
    let beats = match pass.reduce {
        Reduce::Sum => return format!("{sum} += {term};\n"),
        Reduce::Max => '>',
        Reduce::Min => '<',
    };
    format!(
        "if (is_first || {term} {beats} {sum} || {term} != {term}) {sum} = {term}, {winner} = {id};\n"
    )
}

/// Writes a query's `sum` to a column of its row.
fn conclusion(pass: &Pass, (table, column): (Table, u32), sum: &str, winner: &str) -> String {
    let position = format!("job.own() * {} + {column}", pass.widths[table]);
    let mut text = format!("job.write({table}, {position}, {sum}, {});\n", pass.adds);
    if pass.pair_id.is_some() && table == RESULT {
        text += &format!("job.write({WINNERS}, {position}, {winner}, false);\n");
    }
    text
}
