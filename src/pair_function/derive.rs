//! The derivative of a function of a pair, which is another such function. The slopes are torch's
//! own, at kinks too.

use std::collections::BTreeMap;
use std::f64::consts::FRAC_2_SQRT_PI;

use super::graph::*;
use super::ops::{Op, Type};

/// A parameter that is picked from at most this many is summed as each of them, in registers.
const FEW_CHOICES: i64 = 16;

/// `expression!(graph, Mul(a, Neg(b)))`, where a literal is a number.
macro_rules! expression {
    ($graph:ident, $op:ident($($head:tt $(($($inner:tt)*))?),*)) => {{
        let arguments = [$(expression!($graph, $head $(($($inner)*))?)),*];
        $graph.apply(Op::$op, &arguments)
    }};
    ($graph:ident, $number:literal) => {
        $graph.number($number)
    };
    ($graph:ident, $id:ident) => {
        $id
    };
}

/// What `g`, the slope in the result `r` of an operation, adds to the slope in one argument.
fn slope(
    graph: &mut Graph,
    (op, [a, b, _]): (Op, [Id; 3]),
    r: Id,
    g: Id,
    argument: usize,
) -> Option<Id> {
    macro_rules! e {
        ($($all:tt)*) => { expression!(graph, $($all)*) };
    }
    Some(match (op, argument) {
        (Op::Add, _) | (Op::Sub | Op::Fmod | Op::Single, 0) | (Op::Carry, 1) => g,
        (Op::Sub | Op::Neg, _) => e!(Neg(g)),
        (Op::Mul, 0) => e!(Mul(g, b)),
        (Op::Mul, _) => e!(Mul(g, a)),
        (Op::Div, 0) => e!(Div(g, b)),
        (Op::Div, _) => e!(Neg(Mul(Div(g, b), r))),
        (Op::Fmod, _) => e!(Neg(Mul(g, Mul(Sign(Div(a, b)), Floor(Abs(Div(a, b))))))),
        (Op::Pow, 0) => e!(Select(Equal(b, 0.0), 0.0, Mul(g, Mul(b, Pow(a, Sub(b, 1.0)))))),
        (Op::Pow, _) => e!(Mul(g, Select(Mul(Equal(a, 0.0), AtMost(0.0, b)), 0.0, Mul(r, Log(a))))),
        (Op::Atan2, _) => {
            let square = e!(Add(Mul(a, a), Mul(b, b)));
            let scaled = e!(Mul(
                g,
                Select(Equal(square, 0.0), 0.0, Recip(Select(Equal(square, 0.0), 1.0, square)))
            ));
            if argument == 0 { e!(Mul(scaled, b)) } else { e!(Neg(Mul(scaled, a))) }
        }
        (Op::Max | Op::Min, _) => {
            let loses =
                if (op == Op::Max) == (argument == 0) { e!(Less(a, b)) } else { e!(Less(b, a)) };
            e!(Select(loses, 0.0, Select(Equal(a, b), Mul(g, 0.5), g)))
        }
        (Op::Abs, _) => e!(Mul(g, Sign(a))),
        (Op::Recip, _) => e!(Neg(Mul(g, Mul(r, r)))),
        (Op::Sqrt, _) => e!(Div(g, Add(r, r))),
        (Op::Rsqrt, _) => e!(Neg(Mul(Mul(g, 0.5), Mul(r, Mul(r, r))))),
        (Op::Exp, _) => e!(Mul(g, r)),
        (Op::Expm1, _) => e!(Mul(g, Add(r, 1.0))),
        (Op::Log, _) => e!(Div(g, a)),
        (Op::Log1p, _) => e!(Div(g, Add(a, 1.0))),
        (Op::Sin, _) => e!(Mul(g, Cos(a))),
        (Op::Cos, _) => e!(Neg(Mul(g, Sin(a)))),
        (Op::Acos, _) => e!(Neg(Mul(g, Rsqrt(Sub(1.0, Mul(a, a)))))),
        (Op::Tanh, _) => e!(Mul(g, Sub(1.0, Mul(r, r)))),
        (Op::Sigmoid, _) => e!(Mul(g, Mul(r, Sub(1.0, r)))),
        (Op::Erf | Op::Erfc, _) => {
            let height = graph.number(if op == Op::Erf { FRAC_2_SQRT_PI } else { -FRAC_2_SQRT_PI });
            e!(Mul(g, Mul(height, Exp(Neg(Mul(a, a))))))
        }
        (Op::Select, 1) => e!(Select(a, g, 0.0)),
        (Op::Select, 2) => e!(Select(a, 0.0, g)),
        _ => return None,
    })
}

/// For each node, bounds on it, if it is an address that is made of checked indices.
fn ranges(graph: &Graph) -> Vec<Option<[i64; 2]>> {
    let mut ranges: Vec<Option<[i64; 2]>> = vec![];
    for &node in &graph.nodes {
        let range = match node {
            Node::Integer(value @ 0..) => Some([value; 2]),
            Node::Apply(op @ (Op::Checked | Op::IntAdd | Op::IntMul), [a, b, _]) => {
                match (op, ranges[a as usize], ranges[b as usize]) {
                    (Op::Checked, Some(known), Some([size, _])) if known[1] < size => Some(known),
                    (Op::Checked, _, Some([_, size])) => Some([0, (size - 1).max(0)]),
                    (Op::IntAdd, Some(a), Some(b)) => {
                        a[1].checked_add(b[1]).map(|high| [a[0] + b[0], high])
                    }
                    (Op::IntMul, Some(a), Some(b)) => {
                        a[1].checked_mul(b[1]).map(|high| [a[0] * b[0], high])
                    }
                    _ => None,
                }
            }
            _ => None,
        };
        ranges.push(range);
    }
    ranges
}

/// Sums by place.
#[derive(Default)]
pub struct Sums(BTreeMap<Place, Id>);

impl Sums {
    pub fn add(&mut self, graph: &mut Graph, place: Place, term: Id) {
        let sum = self.0.get(&place).map_or(term, |&sum| graph.apply(Op::Add, &[sum, term]));
        self.0.insert(place, sum);
    }

    pub fn into_outputs(self) -> Outputs {
        self.0.into_iter().collect()
    }
}

/// The gradients in the `wanted` fields, given each output's node with its slope.
pub fn derive(
    graph: &mut Graph,
    seeds: &[[Id; 2]],
    wanted: [bool; FIELDS],
    dims: u32,
    has_queries: bool,
) -> Outputs {
    let (ranges, mut slopes) = (ranges(graph), vec![None; graph.nodes.len()]);
    let add_slope = |graph: &mut Graph, sum: &mut Option<Id>, term: Id| {
        *sum = Some(sum.map_or(term, |sum| graph.apply(Op::Add, &[sum, term])));
    };
    for &[id, seed] in seeds {
        add_slope(graph, &mut slopes[id as usize], seed);
    }
    let mut sums = Sums::default();
    for id in (0..slopes.len()).rev() {
        let Some(g) = slopes[id] else { continue };
        let mut terms = vec![];
        match graph.nodes[id] {
            Node::Apply(op, arguments) => {
                for number in (0..op.takes().len()).filter(|&it| op.takes()[it] == Type::Real) {
                    if let Some(term) = slope(graph, (op, arguments), id as Id, g, number) {
                        add_slope(graph, &mut slopes[arguments[number] as usize], term);
                    }
                }
            }
            Node::Offset(axis) => {
                terms.push(((POINTS, At::Row(End::Other, axis)), g));
                let table = if has_queries { QUERIES } else { POINTS };
                terms.push(((table, At::Row(End::Own, axis)), expression!(graph, Neg(g))));
                for vector in 0..dims {
                    let shift = graph.add(Node::Shift(vector));
                    let term = expression!(graph, Mul(g, ToReal(shift)));
                    terms.push(((CELLS, At::Row(End::Own, vector * dims + axis)), term));
                }
            }
            Node::Read(place @ (table, At::Computed(address))) => match ranges[address as usize] {
                Some([low, high]) if high - low < FEW_CHOICES => {
                    terms.extend((low..=high).map(|choice| {
                        let own = graph.add(Node::Integer(choice));
                        (
                            (table, At::Fixed(choice as u32)),
                            expression!(graph, Select(IntEqual(address, own), g, 0.0)),
                        )
                    }))
                }
                _ => terms.push((place, g)),
            },
            Node::Read(place) => terms.push((place, g)),
            _ => {}
        }
        for (place, term) in
            terms.into_iter().filter(|(place, _)| wanted.get(place.0) == Some(&true))
        {
            sums.add(graph, place, term);
        }
    }
    sums.into_outputs()
}
