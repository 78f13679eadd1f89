//! Whatever text a saved model holds as its function, the result and both derivatives are refused or
//! computed within their tensors, and are the same each time.
#![no_main]

use arbitrary::Arbitrary;
use spatial_hash::fuzzing::{Op, Type};
use spatial_hash_fuzz::cloud::{Number, Scene};
use spatial_hash_fuzz::{Value, call, tensor};
use tch::{Device, Kind, Tensor};

/// In the order of the text's first line.
const TABLES: [(&str, Type); 6] = [
    ("values", Type::Real),
    ("query_values", Type::Real),
    ("params", Type::Real),
    ("integers", Type::Integer),
    ("query_integers", Type::Integer),
    ("integer_params", Type::Integer),
];

/// Each `u8` picks among what is allowed there, so that most texts get past the parser.
#[derive(Arbitrary, Debug)]
enum Line {
    Number(Number),
    Whole(i64),
    Offset(u8),
    Read { table: u8, column: u8 },
    ReadAt { is_integer: bool, index: u8 },
    Apply { op: u8, arguments: [u8; 3] },
    Out(u8),
}

#[derive(Arbitrary, Debug)]
struct Input {
    widths: [u8; 6],
    reduce: u8,
    wanted: [[bool; 7]; 2],
    is_double: bool,
    has_queries: bool,
    is_periodic: bool,
    lines: Vec<Line>,
    /// Where to cut the text, how much, and what to put there.
    damages: Vec<(u16, u8, String)>,
    scene: Scene,
}

fn program(widths: [usize; 6], lines: &[Line]) -> String {
    let mut text =
        format!("1 3 {}\noffset 0\nwhole 0\n", widths.map(|it| it.to_string()).join(" "));
    let mut types = vec![Type::Real, Type::Integer];
    for line in lines.iter().take(100) {
        let earlier = |wanted: Type, choice: u8| {
            let fitting = (0..types.len()).rev().filter(|&value| types[value] == wanted);
            fitting.cycle().nth(choice.into()).unwrap()
        };
        let (words, gives) = match *line {
            Line::Number(number) => (format!("number {}", number.get()), Some(Type::Real)),
            Line::Whole(number) => (format!("whole {number}"), Some(Type::Integer)),
            Line::Offset(axis) => (format!("offset {}", axis % 3), Some(Type::Real)),
            Line::Read { table, column } => {
                let table = usize::from(table) % TABLES.len();
                let (name, gives) = TABLES[table];
                (format!("{name} {}", usize::from(column) % widths[table]), Some(gives))
            }
            Line::ReadAt { is_integer, index } => {
                let (name, gives) = TABLES[if is_integer { 5 } else { 2 }];
                (format!("{name}_at {}", earlier(Type::Integer, index)), Some(gives))
            }
            Line::Apply { op, arguments } => {
                let name = Op::NAMES[usize::from(op) % Op::NAMES.len()];
                let op = Op::named(name).unwrap();
                let arguments = op.takes().iter().zip(arguments);
                let words = arguments.map(|(&takes, it)| format!(" {}", earlier(takes, it)));
                (format!("{name}{}", String::from_iter(words)), Some(op.gives()))
            }
            Line::Out(value) => (format!("out {}", usize::from(value) % types.len()), None),
        };
        text += &(words + "\n");
        types.extend(gives);
    }
    text + &format!("out {}\n", types.len() - 1)
}

/// 0, 1, 2, 0, ..., which are indices within some tables and beyond others.
fn filled(length: usize, kind: Kind) -> Tensor {
    Tensor::arange(length as i64, (Kind::Int64, Device::Cpu)).remainder(3).to_kind(kind)
}

fn given(is_given: bool, value: Value) -> Value {
    if is_given { value } else { Value::None }
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let widths = input.widths.map(|width| 1 + usize::from(width % 4));
    let mut text = program(widths, &input.lines).into_bytes();
    for (at, length, new) in &input.damages {
        let start = usize::from(*at) % (text.len() + 1);
        let end = text.len().min(start + usize::from(length % 8));
        text.splice(start..end, new.bytes());
    }
    // What is not UTF-8 is refused as no string, before it is parsed.
    let text = String::from_utf8_lossy(&text);

    let kind = if input.is_double { Kind::Double } else { Kind::Float };
    let points = input.scene.points().to_kind(kind);
    let count = points.size()[0] as usize;
    // A box as wide as the ball, so that images are few.
    let cell = Tensor::eye(3, (kind, Device::Cpu)) * f64::from(input.scene.radius.get()) * 1.5;
    let wanted = input.wanted.map(|fields| fields.map(|is_wanted| b'0' + u8::from(is_wanted)));
    let run = |operator, more: &dyn Fn() -> _| {
        let once = || {
            let mut arguments: Vec<(&str, Value)> = more();
            arguments.extend([
                ("points", tensor(&points)),
                input.scene.radius(),
                ("queries", given(input.has_queries, Value::Tensor(points.flip(0)))),
                ("cell", given(input.is_periodic, tensor(&cell))),
                ("pbc", Value::IntList(&[1])),
                ("exclude_self", Value::Bool(false)),
                ("program", Value::Str(text.as_bytes())),
                ("reduce", Value::Str([b"sum", b"max", b"min"][usize::from(input.reduce % 3)])),
            ]);
            arguments.extend(
                ["radii", "batch", "query_batch", "pbc_tensor"].map(|name| (name, Value::None)),
            );
            for ((name, holds), width) in TABLES.into_iter().zip(widths) {
                let length = if name.ends_with("params") { width } else { width * count };
                let kind = if holds == Type::Real { kind } else { Kind::Int64 };
                arguments.push((name, Value::Tensor(filled(length, kind))));
            }
            call(operator, arguments)
        };
        let (results, again) = (once()?, once().unwrap());
        for (result, again) in results.iter().zip(&again) {
            assert!(result.allclose(again, 0.0, 0.0, true), "{operator} differs between runs");
        }
        Some(results)
    };

    let Some(results) = run("_neighbor_reduce", &Vec::new) else { return };
    let backward = |tangent: Option<&Tensor>| {
        vec![
            ("winners", tensor(&results[2])),
            ("upstream", Value::Tensor(filled(results[0].numel(), kind))),
            ("wanted", Value::Str(&wanted[0])),
            ("tangent", tangent.map_or(Value::None, tensor)),
            ("wanted_again", given(tangent.is_some(), Value::Str(&wanted[1]))),
        ]
    };
    let Some(first) = run("_neighbor_reduce_backward", &|| backward(None)) else { return };
    run("_neighbor_reduce_backward", &|| backward(Some(&filled(first[0].numel(), kind))));
});
