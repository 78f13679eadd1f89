//! A pass as steps between registers. A step costs about the same whatever arithmetic it does, so
//! there are as few as can be. No result changes by that, since each operation still rounds.

use crate::pair_function::graph::*;
use crate::pair_function::ops::{File, Op, Type};
use crate::pair_function::plan::Pass;
use crate::points::Real;

/// These have registers of their own, and more would push the others out of the cache.
const MAX_CONSTANTS: usize = 16;
const MAX_TRIPLES: usize = 4;

/// Arithmetic on a value, with a second one.
#[derive(Clone, Copy)]
pub enum Arithmetic {
    Plus,
    Minus,
    TakenFrom,
    Times,
    /// Ignores the second.
    Negated,
}

impl Arithmetic {
    /// Each way to read a node as arithmetic on an input, with the second input.
    fn readings(node: Node) -> Vec<(Id, Self, Id)> {
        match node {
            Node::Apply(Op::Add, [a, b, _]) => vec![(b, Self::Plus, a), (a, Self::Plus, b)],
            Node::Apply(Op::Mul, [a, b, _]) => vec![(b, Self::Times, a), (a, Self::Times, b)],
            Node::Apply(Op::Sub, [a, b, _]) => vec![(a, Self::Minus, b), (b, Self::TakenFrom, a)],
            Node::Apply(Op::Neg, [a, ..]) => vec![(a, Self::Negated, a)],
            _ => vec![],
        }
    }

    /// This on the first two registers, and `then` on its result and the third.
    #[inline(always)]
    pub fn run<T: Real>(self, then: Self, reals: &mut File<T>, from: [usize; 3], to: usize) {
        // Chooses outside the loop, so that each pair of operations has one of its own.
        macro_rules! with {
            ($arithmetic:expr, $function:ident => $body:expr) => {
                with!($arithmetic, $function, $body, Plus |a: T, b: T| a + b, Minus |a: T, b: T| a - b,
                    TakenFrom |a: T, b: T| b - a, Times |a: T, b: T| a * b, Negated |a: T, _: T| -a)
            };
            ($arithmetic:expr, $function:ident, $body:expr, $($name:ident $value:expr),*) => {
                match $arithmetic {
                    $(Self::$name => {
                        let $function = $value;
                        $body
                    })*
                }
            };
        }
        with!(self, first => with!(then, second => {
            reals.combine(from, to, |a, b, c| second(first(a, b), c))
        }))
    }
}

#[derive(Clone, Copy)]
pub enum Action {
    /// Its inputs are those of the step.
    Evaluate(Node),
    Fused(Arithmetic, Arithmetic),
    /// Columns of the other end's row from this one on, into successive registers.
    ReadThree(Table, u32),
}

#[derive(Clone, Copy)]
pub struct Step {
    pub action: Action,
    pub from: [usize; 3],
    pub to: usize,
}

pub struct Steps {
    /// Those that give all pairs the same value, in registers that no other step writes.
    pub once: Vec<Step>,
    pub for_each_block: Vec<Step>,
    /// Of each node that the pass's outputs name.
    pub registers: Vec<usize>,
    /// The registers of reals, and of integers.
    pub counts: [usize; 2],
    /// The tables of reals whose rows are read for the other end and for the query, and those that are written.
    pub gathered: Vec<Table>,
    pub own: Vec<Table>,
    pub written: Vec<Table>,
}

impl Steps {
    pub fn of(pass: &Pass) -> Self {
        let addresses = pass
            .outputs
            .iter()
            .filter_map(|it| if let (_, At::Computed(id)) = it.0 { Some(id) } else { None });
        let kept: Vec<Id> =
            pass.outputs.iter().map(|it| it.1).chain(addresses).chain(pass.pair_id).collect();
        let is_constant = constants(&pass.nodes);
        let actions = fuse(&pass.nodes, &kept, &is_constant);

        let mut last_use = vec![None; pass.nodes.len()];
        for (id, (_, inputs)) in
            actions.iter().enumerate().filter_map(|(id, it)| Some((id, it.as_ref()?)))
        {
            inputs.iter().for_each(|&input| last_use[input as usize] = Some(id));
        }
        kept.iter().for_each(|&id| last_use[id as usize] = None);

        let triples = triples(pass);
        let reads = triples.iter().zip((3..).step_by(3)).map(|(&(table, column), to)| Step {
            action: Action::ReadThree(table, column),
            from: [0; 3],
            to,
        });
        let (mut once, mut for_each_block) = (vec![], reads.collect::<Vec<_>>());
        let (mut registers, mut counts, mut free) =
            (vec![0; pass.nodes.len()], [3 * (1 + triples.len()), 0], [vec![], vec![]]);
        for (id, (node, action)) in pass.nodes.iter().zip(&actions).enumerate() {
            let Some((action, inputs)) = action else { continue };
            if let Some(own) = register_in_triple(pass, &triples, *node) {
                (registers[id], last_use[id]) = (own, None);
                continue;
            }
            let mut from = [0; 3];
            for (from, input) in from.iter_mut().zip(inputs.iter().map(|&it| it as usize)) {
                *from = registers[input];
            }
            let file = node.gives() as usize;
            let reused = if is_constant[id] { None } else { free[file].pop() };
            registers[id] = reused.unwrap_or(counts[file]);
            counts[file] += usize::from(reused.is_none());
            for input in inputs.iter().map(|&it| it as usize).filter(|&it| !is_constant[it]) {
                if last_use[input].take_if(|last| *last == id).is_some() {
                    free[pass.nodes[input].gives() as usize].push(registers[input]);
                }
            }
            let steps = if is_constant[id] { &mut once } else { &mut for_each_block };
            steps.push(Step { action: *action, from, to: registers[id] });
        }

        let read_for = |end: End| {
            let reads = |table, node: &Node| matches!(*node, Node::Read((of, At::Row(at, _))) if of == table && at == end);
            (0..INTEGERS).filter(|&table| pass.nodes.iter().any(|it| reads(table, it))).collect()
        };
        let is_written =
            |table| pass.outputs.iter().any(|it| matches!(it.0, (of, At::Row(..)) if of == table));
        Self {
            once,
            for_each_block,
            registers,
            counts,
            gathered: read_for(End::Other),
            own: read_for(End::Own),
            written: (0..FIELDS).filter(|&table| is_written(table)).collect(),
        }
    }
}

/// For a read of the other end's row: the table and the first of three columns, and its place among them.
fn triple_of(pass: &Pass, node: Node) -> Option<((Table, u32), usize)> {
    let Node::Read((table @ ..INTEGERS, At::Row(End::Other, column))) = node else { return None };
    let first = (column / 3 * 3).min((pass.widths[table] as u32).checked_sub(3)?);
    Some(((table, first), (column - first) as usize))
}

/// The first few, each of which one load for each pair reads whole.
fn triples(pass: &Pass) -> Vec<(Table, u32)> {
    let mut triples = vec![];
    for (triple, _) in pass.nodes.iter().filter_map(|&node| triple_of(pass, node)) {
        if triples.len() < MAX_TRIPLES && !triples.contains(&triple) {
            triples.push(triple);
        }
    }
    triples
}

/// The first three registers of reals hold the offsets, and the following ones the `triples`.
fn register_in_triple(pass: &Pass, triples: &[(Table, u32)], node: Node) -> Option<usize> {
    if let Node::Offset(axis) = node {
        return Some(axis as usize);
    }
    let (triple, place) = triple_of(pass, node)?;
    Some(3 * (1 + triples.iter().position(|&it| it == triple)?) + place)
}

/// Marks the first few reals that are the same for all pairs.
fn constants(nodes: &[Node]) -> Vec<bool> {
    let (mut marks, mut count) = (Vec::<bool>::new(), 0);
    for node in nodes {
        let is_same = match node {
            Node::Number(_) | Node::Read((_, At::Fixed(_))) => true,
            Node::Apply(..) => node.inputs().iter().all(|&input| marks[input as usize]),
            _ => false,
        };
        marks.push(is_same && node.gives() == Type::Real && count < MAX_CONSTANTS);
        count += usize::from(marks[marks.len() - 1]);
    }
    marks
}

/// Each node's action and inputs. Arithmetic that only other arithmetic needs, and once, has none.
fn fuse(nodes: &[Node], kept: &[Id], is_constant: &[bool]) -> Vec<Option<(Action, Vec<Id>)>> {
    let mut uses = vec![0; nodes.len()];
    nodes.iter().flat_map(Node::inputs).chain(kept).for_each(|&id| uses[id as usize] += 1);
    let mut actions = Vec::<Option<(Action, Vec<Id>)>>::new();
    for &node in nodes {
        let fused = Arithmetic::readings(node).into_iter().find_map(|(inner, then, c)| {
            let place = inner as usize;
            let is_plain = matches!(actions[place], Some((Action::Evaluate(_), _)));
            let &(a, first, b) = Arithmetic::readings(nodes[place]).first()?;
            // A negation has no second input, and so names its first again.
            let inputs = vec![a, b, if c == inner { a } else { c }];
            (is_plain && uses[place] == 1 && !is_constant[place])
                .then_some((place, (Action::Fused(first, then), inputs)))
        });
        let action = fused.map(|(inner, action)| {
            actions[inner] = None;
            action
        });
        actions.push(action.or_else(|| Some((Action::Evaluate(node), node.inputs().to_vec()))));
    }
    actions
}
