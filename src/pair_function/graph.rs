//! A function of one pair, as scalar operations between tables.

use std::collections::HashMap;

use super::ops::{Op, Type};

pub type Id = u32;

/// A tensor that is read or written. The first [`FIELDS`] can have gradients, and are in the order
/// of the backward operator's result.
pub type Table = usize;
pub const POINTS: Table = 0;
pub const QUERIES: Table = 1;
pub const VALUES: Table = 2;
pub const QUERY_VALUES: Table = 3;
pub const PARAMS: Table = 4;
/// Each query's box.
pub const CELLS: Table = 5;
/// Where it is read, it is the gradient that came from upstream.
pub const RESULT: Table = 6;
pub const FIELDS: usize = 7;
/// With a field added: what came from upstream for the gradient of that field.
pub const TANGENT: Table = FIELDS;
pub const INTEGERS: Table = 2 * FIELDS;
pub const QUERY_INTEGERS: Table = INTEGERS + 1;
pub const INTEGER_PARAMS: Table = INTEGERS + 2;
pub const WINNERS: Table = INTEGERS + 3;
pub const INTEGER_RESULT: Table = INTEGERS + 4;
pub const TABLES: usize = INTEGERS + 5;

/// The ends of a pair: the query of the walk, and the stored point.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum End {
    Own,
    Other,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum At {
    /// A column of that end's row.
    Row(End, u32),
    Fixed(u32),
    /// The node is checked against the table's length.
    Computed(Id),
}

pub type Place = (Table, At);

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Node {
    /// The bits of a float64.
    Number(u64),
    Integer(i64),
    /// On an axis, from the own end to the other.
    Offset(u32),
    /// How many of a periodic box's vectors that offset holds.
    Shift(u32),
    Index(End),
    Read(Place),
    /// Arguments that it does not take are 0.
    Apply(Op, [Id; 3]),
}

impl Node {
    pub fn gives(self) -> Type {
        match self {
            Self::Number(_) | Self::Offset(_) | Self::Read((..INTEGERS, _)) => Type::Real,
            Self::Apply(op, _) => op.gives(),
            _ => Type::Integer,
        }
    }

    /// The nodes that its value needs.
    pub fn inputs(&self) -> &[Id] {
        match self {
            Self::Apply(Op::Carry, [value, ..]) | Self::Read((_, At::Computed(value))) => {
                std::slice::from_ref(value)
            }
            Self::Apply(op, arguments) => &arguments[..op.takes().len()],
            _ => &[],
        }
    }
}

/// Each node is held once, after its inputs.
#[derive(Clone, Default)]
pub struct Graph {
    pub nodes: Vec<Node>,
    ids: HashMap<Node, Id>,
}

/// What each pair adds to some places.
pub type Outputs = Vec<(Place, Id)>;

impl Graph {
    pub fn add(&mut self, node: Node) -> Id {
        *self.ids.entry(node).or_insert_with(|| {
            self.nodes.push(node);
            self.nodes.len() as Id - 1
        })
    }

    pub fn number(&mut self, value: f64) -> Id {
        self.add(Node::Number(value.to_bits()))
    }

    /// It simplifies only where no bit changes.
    pub fn apply(&mut self, op: Op, given: &[Id]) -> Id {
        let mut arguments = [0; 3];
        arguments[..given.len()].copy_from_slice(given);
        if matches!(op, Op::Add | Op::Mul) {
            arguments[..2].sort_unstable();
        }
        let is = |id: Id, value: f64| self.nodes[id as usize] == Node::Number(value.to_bits());
        match (op, arguments) {
            (Op::Mul, [one, other, _] | [other, one, _]) if is(one, 1.0) => return other,
            // So that a pair and its mirror share all that follows from their length.
            (Op::Mul, [a, b, _]) if a == b => {
                if let Node::Apply(Op::Sub, [zero, inner, _]) = self.nodes[a as usize]
                    && is(zero, 0.0)
                {
                    arguments = [inner, inner, 0];
                }
            }
            _ => {}
        }
        self.add(Node::Apply(op, arguments))
    }

    /// Copies what the `roots` of another graph need, and returns their new ids. `mirrored`, it is
    /// the function of the same pair as its other end sees it.
    pub fn import(&mut self, from: &Self, roots: &[Id], mirrored: bool) -> Vec<Id> {
        let mut is_needed = vec![false; from.nodes.len()];
        roots.iter().for_each(|&root| is_needed[root as usize] = true);
        for (id, node) in from.nodes.iter().enumerate().rev() {
            if is_needed[id] {
                node.inputs().iter().for_each(|&input| is_needed[input as usize] = true);
            }
        }
        let turned = |end| if (end == End::Own) == mirrored { End::Other } else { End::Own };
        let mut new = vec![0; from.nodes.len()];
        for (id, &node) in from.nodes.iter().enumerate().filter(|&(id, _)| is_needed[id]) {
            let inputs: Vec<Id> = node.inputs().iter().map(|&input| new[input as usize]).collect();
            new[id] = match node {
                Node::Apply(Op::Carry, _) => inputs[0],
                Node::Apply(op, _) => self.apply(op, &inputs),
                // Not a negation, which would turn 0 into -0.
                Node::Offset(_) if mirrored => {
                    let arguments = [self.number(0.0), self.add(node)];
                    self.apply(Op::Sub, &arguments)
                }
                Node::Shift(_) if mirrored => {
                    let arguments = [self.add(Node::Integer(0)), self.add(node)];
                    self.apply(Op::IntSub, &arguments)
                }
                Node::Index(end) => self.add(Node::Index(turned(end))),
                Node::Read((table, At::Row(end, column))) => {
                    self.add(Node::Read((table, At::Row(turned(end), column))))
                }
                Node::Read((table, At::Computed(_))) => {
                    self.add(Node::Read((table, At::Computed(inputs[0]))))
                }
                _ => self.add(node),
            };
        }
        roots.iter().map(|&root| new[root as usize]).collect()
    }
}
