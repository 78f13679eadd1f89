//! The walks that give a function's result, or one of its derivatives.
//!
//! A walk sums only into its own queries' rows, so it needs no atomics and is the same on every run.
//! What goes to the stored points is summed by a second walk in which they are the queries. Where
//! they are the queries anyway, one walk takes each pair both ways.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyhow::{Result, ensure};

use super::derive::{Sums, derive};
use super::graph::*;
use super::ops::Op;
use super::stored::{Function, MAX_BYTES};
use super::{cpu, cuda};
use crate::cpu::PerProcess;

/// Taking a pair both ways saves a walk, which is nothing beside a longer function.
const MAX_NODES_BOTH_WAYS: usize = 2048;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Reduce {
    Sum,
    Max,
    Min,
}

/// All that decides a plan, beside the function.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Task {
    pub reduce: Reduce,
    /// The fields of the first derivative, and of the second.
    pub wanted: [Option<[bool; FIELDS]>; 2],
    pub has_queries: bool,
    pub has_radii: bool,
    pub is_periodic: bool,
    pub is_double: bool,
}

/// One walk.
pub struct Pass {
    pub nodes: Vec<Node>,
    /// None is in the other end's row.
    pub outputs: Outputs,
    pub reduce: Reduce,
    /// With an extreme, what tells a query's pairs apart.
    pub pair_id: Option<Id>,
    /// Whether it adds to its outputs' rows. Otherwise it writes them whole.
    pub adds: bool,
    pub is_transposed: bool,
    pub is_double: bool,
    pub widths: [usize; TABLES],
    steps: OnceLock<cpu::Steps>,
    code: OnceLock<cuda::Code>,
}

impl Pass {
    pub fn on_cpu(&self) -> &cpu::Steps {
        self.steps.get_or_init(|| cpu::Steps::of(self))
    }

    pub fn on_gpu(&self) -> &cuda::Code {
        self.code.get_or_init(|| cuda::Code::of(self))
    }

    pub fn sums_params(&self) -> bool {
        self.outputs.iter().any(|(place, _)| place.0 == PARAMS)
    }
}

/// A program that has been checked, and the plans that have been made for it.
pub struct Prepared {
    pub function: Function,
    plans: Mutex<HashMap<Task, Arc<Vec<Pass>>>>,
}

impl Prepared {
    pub fn of(text: &str) -> Result<Arc<Self>> {
        static ALL: PerProcess<Mutex<HashMap<String, Arc<Prepared>>>> = PerProcess::new();
        let length = text.len();
        ensure!(length <= MAX_BYTES, "program must have at most {MAX_BYTES} bytes, got {length}");
        let mut all = ALL.get().lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = all.get(text) {
            return Ok(known.clone());
        }
        let prepared = Arc::new(Self { function: Function::parse(text)?, plans: Mutex::default() });
        all.insert(text.into(), prepared.clone());
        Ok(prepared)
    }

    pub fn plan(&self, task: Task) -> Arc<Vec<Pass>> {
        let mut plans = self.plans.lock().unwrap_or_else(PoisonError::into_inner);
        plans.entry(task).or_insert_with(|| Arc::new(passes(&self.function, task))).clone()
    }
}

/// The point's index, above it a mix of the shifts. Both ends of the pair can work it out.
fn pair_id(graph: &mut Graph, is_periodic: bool) -> Id {
    let index = graph.add(Node::Index(End::Other));
    let factors = [1 << 30, 2053 << 30, (2053 * 2053) << 30];
    (0..).zip(factors).filter(|_| is_periodic).fold(index, |id, (axis, factor)| {
        let arguments = [graph.add(Node::Shift(axis)), graph.add(Node::Integer(factor))];
        let term = graph.apply(Op::IntMul, &arguments);
        graph.apply(Op::IntAdd, &[id, term])
    })
}

fn passes(function: &Function, task: Task) -> Vec<Pass> {
    let (mut graph, mut outputs) = (function.graph.clone(), function.outputs.clone());
    let id = (task.reduce != Reduce::Sum).then(|| pair_id(&mut graph, task.is_periodic));
    for (order, wanted) in task.wanted.into_iter().flatten().enumerate() {
        let mut seeds = vec![];
        for &((table, at), node) in outputs.iter().filter(|(place, _)| place.0 < FIELDS) {
            let mut seed = graph.add(Node::Read((table + order * TANGENT, at)));
            if let Some(id) = id.filter(|_| order == 0) {
                let winner = graph.add(Node::Read((WINNERS, at)));
                let arguments = [graph.apply(Op::IntEqual, &[winner, id]), seed, graph.number(0.0)];
                seed = graph.apply(Op::Select, &arguments);
            }
            seeds.push([node, seed]);
        }
        outputs =
            derive(&mut graph, &seeds, wanted, function.widths[POINTS] as u32, task.has_queries);
    }

    let is_derivative = task.wanted[0].is_some();
    let (of_other, of_own): (Outputs, Outputs) =
        outputs.into_iter().partition(|(place, _)| matches!(place.1, At::Row(End::Other, _)));
    let pass = |sides: &[(&Outputs, bool)]| {
        let (mut own, mut sums) = (Graph::default(), Sums::default());
        for &(outputs, mirrored) in sides {
            let addresses = outputs
                .iter()
                .map(|&((_, at), id)| if let At::Computed(address) = at { address } else { id });
            let roots: Vec<Id> = outputs.iter().map(|it| it.1).chain(addresses).collect();
            let ids = own.import(&graph, &roots, mirrored);
            for (number, &((table, at), _)) in outputs.iter().enumerate() {
                let at = match at {
                    At::Row(_, column) => At::Row(End::Own, column),
                    At::Computed(_) => At::Computed(ids[outputs.len() + number]),
                    fixed => fixed,
                };
                sums.add(&mut own, (table, at), ids[number]);
            }
        }
        let pair_id = id.filter(|_| !is_derivative).map(|id| own.import(&graph, &[id], false)[0]);
        Pass {
            nodes: own.nodes,
            outputs: sums.into_outputs(),
            reduce: if is_derivative { Reduce::Sum } else { task.reduce },
            pair_id,
            adds: is_derivative,
            is_transposed: sides[0].1,
            is_double: task.is_double,
            widths: function.widths,
            steps: OnceLock::new(),
            code: OnceLock::new(),
        }
    };
    let sides = [(&of_own, false), (&of_other, true)];
    let is_symmetric = !task.has_queries && !task.has_radii;
    let mut passes = if is_symmetric && function.graph.nodes.len() <= MAX_NODES_BOTH_WAYS {
        vec![pass(&sides)]
    } else {
        sides.map(|side| pass(&[side])).into()
    };
    passes.retain(|pass| !pass.outputs.is_empty());
    passes
}
