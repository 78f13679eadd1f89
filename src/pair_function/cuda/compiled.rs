//! A pass as straight code, with a variable for each node.

use std::fmt::Write;

use super::{accumulation, conclusion, type_name};
use crate::pair_function::graph::*;
use crate::pair_function::ops::Op;
use crate::pair_function::plan::Pass;

/// In a longer function, values that are computed once would only crowd the registers.
const MAX_NODES_HOISTED: usize = 512;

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

/// What a lane does before its query's pairs, for each of them, and after them.
pub fn parts(pass: &Pass) -> [String; 3] {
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
    let pair_id = format!("v{}", pass.pair_id.unwrap_or(0));
    for (number, &((table, at), id)) in pass.outputs.iter().enumerate() {
        let (sum, term, winner) = (format!("s{number}"), format!("v{id}"), format!("w{number}"));
        after += &match at {
            At::Row(_, column) => conclusion(pass, (table, column), &sum, &winner),
            At::Fixed(place) => format!("job.add_lanes_to_param({place}u, {sum});\n"),
            At::Computed(address) => {
                let _ = writeln!(each, "job.add_to_param(v{address}, {term});");
                continue;
            }
        };
        let _ =
            writeln!(before, "{} {sum} = 0; i64 {winner} = 0;", type_name(pass.nodes[id as usize]));
        each += &accumulation(pass, [&sum, &term, &winner, &pair_id]);
    }
    [before, each, after]
}
