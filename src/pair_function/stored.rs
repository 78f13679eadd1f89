//! A program's stored form, which is untrusted. Saved models hold it, so every later release must
//! read each version.
//!
//! Version 1 is lines of words. The first has the version, the points' axes, and the widths of the
//! six tables in [`NAMES`]. Each later line is a value, numbered from 0, or an output:
//!
//! ```text
//! number 0.5          whole -3             offset <axis>
//! <table> <column>    <table>_at <value>   <operation> <value>...
//! out <value>
//! ```

use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};

use super::graph::*;
use super::ops::{Op, Type};

const VERSION: u32 = 1;
/// A function's own operations are limited where it is traced. Each may take several lines.
const MAX_LINES: usize = 1 << 18;
pub const MAX_BYTES: usize = 32 * MAX_LINES;
/// Of a pair's numbers in, and of those out. A mean adds one to the second.
const MAX_NUMBERS: usize = 128;

pub const NAMES: [(&str, Table); 6] = [
    ("values", VALUES),
    ("query_values", QUERY_VALUES),
    ("params", PARAMS),
    ("integers", INTEGERS),
    ("query_integers", QUERY_INTEGERS),
    ("integer_params", INTEGER_PARAMS),
];

pub struct Function {
    pub graph: Graph,
    pub outputs: Outputs,
    /// Each table's columns or, for the parameters, its length.
    pub widths: [usize; TABLES],
}

fn word<'a, T: FromStr>(words: &mut impl Iterator<Item = &'a str>, what: &str) -> Result<T> {
    words.next().and_then(|word| word.parse().ok()).with_context(|| format!("expected {what}"))
}

impl Function {
    pub fn parse(text: &str) -> Result<Self> {
        let mut lines = text.lines();
        let mut function = Self::of_header(lines.next().unwrap_or_default())
            .context("program must start with its version and widths")?;
        let mut ids = vec![];
        for (number, line) in lines.enumerate() {
            ensure!(number < MAX_LINES, "program must have at most {MAX_LINES} lines");
            (function.read_line(line, &mut ids)).with_context(|| {
                format!("program must be well formed, but line {} is not", number + 2)
            })?;
        }
        let widths = &mut function.widths;
        let numbers = widths[RESULT] + widths[INTEGER_RESULT];
        ensure!(
            numbers <= MAX_NUMBERS + 1,
            "program must give at most {MAX_NUMBERS} numbers, got {numbers}"
        );
        widths[WINNERS] = widths[RESULT];
        widths.copy_within(..FIELDS, TANGENT);
        Ok(function)
    }

    fn of_header(line: &str) -> Result<Self> {
        let (words, mut widths) = (&mut line.split_ascii_whitespace(), [0; TABLES]);
        let version: u32 = word(words, "a version")?;
        ensure!(version == VERSION, "this release reads version {VERSION}, got {version}");
        let dims: usize = word(words, "the number of axes")?;
        ensure!((1..=3).contains(&dims), "expected 1 to 3 axes, got {dims}");
        (widths[POINTS], widths[QUERIES], widths[CELLS]) = (dims, dims, dims * dims);
        for (name, table) in NAMES {
            widths[table] = word::<u32>(words, &format!("the width of {name}"))? as usize;
        }
        ensure!(words.next().is_none(), "expected the end of the line");
        let numbers: usize =
            [VALUES, QUERY_VALUES, INTEGERS, QUERY_INTEGERS].map(|it| widths[it]).iter().sum();
        ensure!(
            numbers <= MAX_NUMBERS,
            "a pair takes at most {MAX_NUMBERS} numbers, got {numbers}"
        );
        Ok(Self { graph: Graph::default(), outputs: vec![], widths })
    }

    fn read_line(&mut self, line: &str, ids: &mut Vec<Id>) -> Result<()> {
        let words = &mut line.split_ascii_whitespace();
        let name = words.next().unwrap_or_default();
        let mut earlier = |graph: &Graph, wanted: Option<Type>| -> Result<Id> {
            let id = *ids
                .get(word::<usize>(words, "the number of a value")?)
                .context("expected an earlier value")?;
            ensure!(
                wanted.is_none_or(|it| graph.nodes[id as usize].gives() == it),
                "expected a value of another type"
            );
            Ok(id)
        };
        let table_named = |name| NAMES.iter().find(|it| it.0 == name).map(|it| it.1);
        let (graph, widths) = (&mut self.graph, &mut self.widths);
        let id = if name == "out" {
            let id = earlier(graph, None)?;
            let table = if graph.nodes[id as usize].gives() == Type::Real {
                RESULT
            } else {
                INTEGER_RESULT
            };
            self.outputs.push(((table, At::Row(End::Own, widths[table] as u32)), id));
            widths[table] += 1;
            None
        } else if let Some(op) = Op::named(name) {
            let arguments: Result<Vec<_>> =
                op.takes().iter().map(|&it| earlier(graph, Some(it))).collect();
            Some(graph.apply(op, &arguments?))
        } else if let Some(table @ (PARAMS | INTEGER_PARAMS)) =
            name.strip_suffix("_at").and_then(table_named)
        {
            ensure!(widths[table] > 0, "expected a table that is not empty");
            let arguments = [
                earlier(graph, Some(Type::Integer))?,
                graph.add(Node::Integer(widths[table] as i64)),
            ];
            let address = graph.apply(Op::Checked, &arguments);
            Some(graph.add(Node::Read((table, At::Computed(address)))))
        } else {
            let mut column = |table: Table| -> Result<u32> {
                let column: u32 = word(words, "a column")?;
                ensure!(
                    (column as usize) < widths[table],
                    "expected a column below {}, got {column}",
                    widths[table]
                );
                Ok(column)
            };
            Some(graph.add(match (name, table_named(name)) {
                (_, Some(table @ (VALUES | INTEGERS))) => {
                    Node::Read((table, At::Row(End::Other, column(table)?)))
                }
                (_, Some(table @ (PARAMS | INTEGER_PARAMS))) => {
                    Node::Read((table, At::Fixed(column(table)?)))
                }
                (_, Some(table)) => Node::Read((table, At::Row(End::Own, column(table)?))),
                ("offset", _) => Node::Offset(column(POINTS)?),
                ("number", _) => Node::Number(word::<f64>(words, "a number")?.to_bits()),
                ("whole", _) => Node::Integer(word(words, "a whole number")?),
                _ => bail!("expected an operation, got {name:.20?}"),
            }))
        };
        ensure!(words.next().is_none(), "expected the end of the line");
        ids.extend(id);
        Ok(())
    }
}
