//! A long pass as a table of instructions, with a loop that has a case for each of their forms.
//!
//! An instruction is its form above the register that it writes, and three operands: `in.y`, `in.z`
//! and `in.w`. Few registers are live at once, since a constant or a parameter is loaded at each use,
//! and each term of a parameter's gradient is added as soon as it is known.

use std::fmt::Write;

use super::{accumulation, conclusion, type_name};
use crate::pair_function::graph::*;
use crate::pair_function::ops::Op;
use crate::pair_function::plan::Pass;

const FORM_BITS: u32 = 8;
const OPERANDS: [&str; 3] = ["in.y", "in.z", "in.w"];

fn register(node: Node, number: impl std::fmt::Display) -> String {
    format!("job.template held<{}>({number})", type_name(node))
}

fn is_reloaded(node: Node) -> bool {
    matches!(node, Node::Number(_) | Node::Integer(_) | Node::Read((_, At::Fixed(_))))
}

#[derive(Default)]
struct Assembler {
    forms: Vec<String>,
    words: Vec<i32>,
    /// Of each node, while it is live.
    registers: Vec<u32>,
    /// The uses of each node that are still to come.
    uses: Vec<usize>,
    free: Vec<u32>,
    register_count: u32,
}

impl Assembler {
    fn new_register(&mut self) -> u32 {
        self.free.pop().unwrap_or_else(|| {
            self.register_count += 1;
            self.register_count - 1
        })
    }

    fn emit(&mut self, form: String, to: u32, [a, b, c]: [u32; 3]) {
        let number = self.forms.iter().position(|known| *known == form).unwrap_or_else(|| {
            self.forms.push(form);
            self.forms.len() - 1
        });
        self.words.extend([to << FORM_BITS | number as u32, a, b, c].map(|word| word as i32));
    }

    /// The registers of some nodes for one instruction, which may write to any of them.
    fn operands(&mut self, pass: &Pass, ids: &[Id]) -> [u32; 3] {
        let (mut operands, mut ended) = ([0; 3], vec![]);
        for (operand, &id) in operands.iter_mut().zip(ids) {
            let is_loaded_here = is_reloaded(pass.nodes[id as usize]);
            *operand =
                if is_loaded_here { self.compute(pass, id) } else { self.registers[id as usize] };
            self.uses[id as usize] -= 1;
            ended.extend((is_loaded_here || self.uses[id as usize] == 0).then_some(*operand));
        }
        self.free.extend(ended);
        operands
    }

    fn compute(&mut self, pass: &Pass, id: Id) -> u32 {
        let node = pass.nodes[id as usize];
        let inputs = self.operands(pass, node.inputs());
        let halves = |bits: u64| [bits as u32, (bits >> 32) as u32, 0];
        let read =
            |position: &str| format!("job.template read<{}>(in.w, {position})", type_name(node));
        let (value, operands) = match node {
            Node::Number(bits) => ("__hiloint2double(in.z, in.y)".into(), halves(bits)),
            Node::Integer(value) => ("(u64)in.z << 32 | in.y".into(), halves(value as u64)),
            Node::Offset(axis) => (format!("pair.offset({axis})"), inputs),
            Node::Shift(axis) => (format!("pair.shift({axis})"), inputs),
            Node::Index(End::Own) => ("job.own()".into(), inputs),
            Node::Index(End::Other) => ("pair.other()".into(), inputs),
            Node::Read((table, at)) => {
                let (position, first) = match at {
                    At::Row(End::Own, column) => ("job.own() * in.z + in.y", column),
                    At::Row(End::Other, column) => ("pair.other() * in.z + in.y", column),
                    At::Fixed(place) => ("in.y", place),
                    At::Computed(_) => ("job.template held<i64>(in.y)", inputs[0]),
                };
                (read(position), [first, pass.widths[table] as u32, table as u32])
            }
            Node::Apply(op, _) => {
                let mut text = op.on_gpu().to_string();
                for (number, &input) in node.inputs().iter().enumerate() {
                    text = text.replace(
                        &format!("${number}"),
                        &register(pass.nodes[input as usize], OPERANDS[number]),
                    );
                }
                (text, inputs)
            }
        };
        let to = self.new_register();
        self.emit(format!("{} = {value};", register(node, "to")), to, operands);
        to
    }
}

/// The outputs, with each sum of a parameter's terms taken apart.
fn terms_of(pass: &Pass) -> Outputs {
    let mut uses = vec![0; pass.nodes.len()];
    let inputs = pass.nodes.iter().flat_map(Node::inputs);
    inputs.chain(pass.outputs.iter().map(|it| &it.1)).for_each(|&id| uses[id as usize] += 1);
    let (mut waiting, mut terms) = (pass.outputs.clone(), vec![]);
    while let Some((place, id)) = waiting.pop() {
        match pass.nodes[id as usize] {
            Node::Apply(Op::Add, [a, b, _]) if place.0 == PARAMS && uses[id as usize] == 1 => {
                waiting.extend([(place, a), (place, b)]);
            }
            _ => terms.push((place, id)),
        }
    }
    terms
}

/// As `compiled::parts`, with the instructions and the number of their registers.
pub fn parts(pass: &Pass) -> ([String; 3], Vec<i32>, usize) {
    let (count, mut before, mut after) = (pass.nodes.len(), String::new(), String::new());
    let mut code =
        Assembler { registers: vec![0; count], uses: vec![0; count], ..Default::default() };
    // After each node: the form, the register and the operands of the outputs that are then known.
    let mut due = vec![vec![]; count];
    for ((table, at), id) in terms_of(pass) {
        let node = pass.nodes[id as usize];
        let (term, mut ids) = (register(node, "in.y"), vec![id]);
        let (form, extra) = match at {
            At::Fixed(place) => (format!("job.add_to_param(in.w, {term});"), [0, place]),
            At::Computed(address) => {
                ids.push(address);
                (format!("job.add_to_param(job.template held<i64>(in.z), {term});"), [0, 0])
            }
            At::Row(_, column) => {
                let ([sum, winner], whole) =
                    ([(); 2].map(|()| code.new_register()), Node::Integer(0));
                ids.extend(pass.pair_id);
                let (own_sum, own_winner) = (register(node, sum), register(whole, winner));
                let _ = writeln!(before, "{own_sum} = 0, {own_winner} = 0;");
                after += &conclusion(pass, (table, column), &own_sum, &own_winner);
                let names =
                    [register(node, "to"), term, register(whole, "in.w"), register(whole, "in.z")];
                (accumulation(pass, names.each_ref().map(String::as_str)), [sum, winner])
            }
        };
        ids.iter().for_each(|&id| code.uses[id as usize] += 1);
        due[ids.iter().fold(0, |last, &id| last.max(id as usize))].push((form, ids, extra));
    }
    for (id, node) in pass.nodes.iter().enumerate().rev() {
        if code.uses[id] > 0 {
            node.inputs().iter().for_each(|&input| code.uses[input as usize] += 1);
        }
    }
    for (id, outputs) in due.into_iter().enumerate() {
        if code.uses[id] > 0 && !is_reloaded(pass.nodes[id]) {
            code.registers[id] = code.compute(pass, id as Id);
        }
        for (form, ids, [to, last]) in outputs {
            let [first, second, _] = code.operands(pass, &ids);
            code.emit(form, to, [first, second, last]);
        }
    }

    let mut each = format!(
        "for (u32 at = 0; at < {}; ++at) {{\nconst uint4 in = job.instruction(at);\n\
         const u32 to = in.x >> {FORM_BITS};\nswitch (in.x % (1 << {FORM_BITS})) {{\n",
        code.words.len() / 4
    );
    for (number, form) in code.forms.iter().enumerate() {
        let _ = writeln!(each, "case {number}: {form} break;");
    }
    ([before, each + "}}\n", after], code.words, code.register_count as usize)
}
