//! A pass as CUDA C++, for `kernels/pair_function/reduce.cu`. Its text is made of our own words and
//! of numbers, never of the program's.

use std::fmt::Write;

use anyhow::Result;
use tch::{Kind, Tensor};

use super::graph::*;
use super::ops::{Op, Type};
use super::plan::{Pass, Reduce};
use super::tables::Tables;
use crate::cuda::{DevicePtr, kernel_struct, shared_constants};
use crate::torch::{TensorExt, is_deterministic};
use crate::walk::cuda::{FULL_WARPS, sink};
use crate::walk::{Source, Space, Walk};

/// In a longer function, values that are computed once would only crowd the registers.
const MAX_NODES_HOISTED: usize = 512;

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
        summing: u32,
    }
}

sink!(ReducePairs, "reduce_pairs" in "pair_function/reduce.cu", splits: false);

pub fn run(walk: &Walk<impl Source, impl Space>, pass: &Pass, tables: &Tables) -> Result<()> {
    let mut results = [DevicePtr::NULL; TABLES];
    for (result, own) in results.iter_mut().zip(&tables.layout) {
        *result =
            DevicePtr::<u8>::of(&tables.floats).offset(own.start * tables.floats.element_bytes());
    }
    (results[INTEGER_RESULT], results[WINNERS]) =
        (DevicePtr::of(&tables.integers), DevicePtr::of(&tables.winners));
    let inputs = tables.inputs.each_ref().map(|input| DevicePtr::of_optional(input.as_ref()));
    let launch = |param_sums, summing| {
        walk.launch_with(
            pass.on_gpu(),
            ReducePairs { inputs, results, param_sums, summing },
            FULL_WARPS,
        )
    };
    if !pass.sums_params() {
        return launch(DevicePtr::NULL, SUM_FLOATS);
    }

    let (own, device) = (&tables.layout[PARAMS], tables.floats.device());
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

fn position(pass: &Pass, (table, at): Place) -> String {
    let width = pass.widths[table];
    match at {
        At::Row(End::Own, column) => format!("job.own() * {width} + {column}"),
        At::Row(End::Other, column) => format!("pair.other() * {width} + {column}"),
        At::Fixed(place) => format!("{place}u"),
        At::Computed(address) => format!("v{address}"),
    }
}

fn value(pass: &Pass, node: Node) -> String {
    match node {
        Node::Number(bits) => format!("__longlong_as_double({bits}ull)"),
        Node::Integer(value) => format!("{}ull", value as u64),
        Node::Offset(axis) => format!("pair.offset({axis})"),
        Node::Shift(axis) => format!("pair.shift({axis})"),
        Node::Index(End::Own) => "job.own()".into(),
        Node::Index(End::Other) => "pair.other()".into(),
        Node::Read(place) => {
            format!(
                "job.template read<{}>({}, {})",
                type_name(node),
                place.0,
                position(pass, place)
            )
        }
        Node::Apply(op, arguments) => (arguments.iter().enumerate())
            .fold(op.on_gpu().into(), |text: String, (number, id)| {
                text.replace(&format!("${number}"), &format!("v{id}"))
            }),
    }
}

/// The function `run_job`, which takes all the pairs of one query.
pub fn source(pass: &Pass) -> String {
    // Before the pairs, for each of them, and after them.
    let [mut before, mut each, mut after] = [const { String::new() }; 3];
    let mut is_hoisted: Vec<bool> = vec![];
    for (id, &node) in pass.nodes.iter().enumerate() {
        let is_short = pass.nodes.len() <= MAX_NODES_HOISTED;
        is_hoisted.push(match node {
            Node::Number(_)
            | Node::Integer(_)
            | Node::Index(End::Own)
            | Node::Read((_, At::Row(End::Own, _))) => true,
            Node::Read((_, At::Fixed(_))) => is_short,
            // A query with no pair has no bad index.
            Node::Apply(op, _) => {
                is_short
                    && op != Op::Checked
                    && node.inputs().iter().all(|&it| is_hoisted[it as usize])
            }
            _ => false,
        });
        let part = if is_hoisted[id] { &mut before } else { &mut each };
        let _ = writeln!(part, "const {} v{id} = {};", type_name(node), value(pass, node));
    }
    for (number, &(place @ (table, at), id)) in pass.outputs.iter().enumerate() {
        let (kind, position) = (type_name(pass.nodes[id as usize]), position(pass, place));
        if let At::Computed(_) = at {
            let _ = writeln!(each, "job.add_to_param({position}, v{id});");
            continue;
        }
        let _ = writeln!(before, "{kind} s{number} = 0; i64 w{number} = 0;");
        let _ = match pass.pair_id {
            None => writeln!(each, "s{number} += v{id};"),
            Some(pair_id) => {
                let beats = if pass.reduce == Reduce::Max { '>' } else { '<' };
                let wins = format!("is_first || v{id} {beats} s{number} || v{id} != v{id}");
                writeln!(each, "if ({wins}) s{number} = v{id}, w{number} = v{pair_id};")
            }
        };
        let _ = match at {
            At::Fixed(_) => writeln!(after, "job.add_lanes_to_param({position}, s{number});"),
            _ => writeln!(after, "job.write({table}, {position}, s{number}, {});", pass.adds),
        };
        if pass.pair_id.is_some() && table == RESULT {
            let _ = writeln!(after, "job.write({WINNERS}, {position}, w{number}, false);");
        }
    }
    let (bits, is_long) = (if pass.is_double { 64 } else { 32 }, pass.nodes.len() > 64);
    format!(
        "using Number = f{bits};\nconstexpr bool IS_LONG = {is_long};\n\
         DEVICE i64 checked(i64 index, i64 size);\n\
         template <class Job> DEVICE void run_job(Job& job) {{\nbool is_first = true;\n{before}\
         job.for_each_pair([&](const typename Job::Pair& pair) {{\n{each}is_first = false;\n}});\n{after}}}\n"
    )
}
