//! The scalar operations of a program, each with its stored name and its form on both devices.
//!
//! Saved models hold the names, so an operation may be added, but never changed.

use std::ops::{Index, IndexMut};

use crate::points::Real;

/// A bool is a real 0 or 1. An integer is 64 bits wide, and wraps.
#[derive(Clone, Copy, PartialEq)]
pub enum Type {
    Real,
    Integer,
}

pub const BLOCK: usize = 256;

/// One value of each pair of a block.
#[derive(Clone)]
#[repr(align(64))]
pub struct Register<V>(pub [V; BLOCK]);

/// The registers of one type.
pub struct File<V> {
    all: Vec<Box<Register<V>>>,
    /// A result is written here, and then swapped in.
    spare: Box<Register<V>>,
}

impl<V: Copy + Default> File<V> {
    pub fn new(count: usize) -> Self {
        let spare = Box::new(Register([V::default(); BLOCK]));
        Self { all: vec![spare.clone(); count], spare }
    }

    #[inline(always)]
    pub fn three_from(&mut self, first: usize) -> [&mut [V; BLOCK]; 3] {
        self.all[first..].first_chunk_mut().expect("there are three").each_mut().map(|it| &mut it.0)
    }

    #[inline(always)]
    pub fn combine(&mut self, [a, b, c]: [usize; 3], to: usize, value: impl Fn(V, V, V) -> V) {
        let (a, b, c) = (&self.all[a].0, &self.all[b].0, &self.all[c].0);
        fill_block(&mut self.spare.0, |pair| value(a[pair], b[pair], c[pair]));
        std::mem::swap(&mut self.all[to], &mut self.spare);
    }
}

impl<V> Index<usize> for File<V> {
    type Output = [V; BLOCK];

    #[inline(always)]
    fn index(&self, register: usize) -> &[V; BLOCK] {
        &self.all[register].0
    }
}

impl<V> IndexMut<usize> for File<V> {
    #[inline(always)]
    fn index_mut(&mut self, register: usize) -> &mut [V; BLOCK] {
        &mut self.all[register].0
    }
}

pub struct Registers<T> {
    pub reals: File<T>,
    pub integers: File<i64>,
}

// SAFETY: C's mathematical functions take any argument, and touch no memory.
unsafe extern "C" {
    safe fn erf(x: f64) -> f64;
    safe fn erfc(x: f64) -> f64;
}

#[inline(always)]
fn truth<T: Real>(holds: bool) -> T {
    if holds { T::one() } else { T::zero() }
}

/// As an argument, `results` is known to overlap nothing that `value` reads.
#[inline(always)]
fn fill_block<V>(results: &mut [V; BLOCK], value: impl Fn(usize) -> V) {
    for (pair, result) in results.iter_mut().enumerate() {
        *result = value(pair);
    }
}

macro_rules! of_type {
    ($registers:ident, Real) => {
        $registers.reals
    };
    ($registers:ident, Integer) => {
        $registers.integers
    };
}

macro_rules! operations {
    ($($(#[$meta:meta])* $op:ident $name:literal ($($arg:ident: $type:ident),*) -> $result:ident, $cuda:literal, $cpu:expr;)*) => {
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        pub enum Op {
            $($(#[$meta])* $op,)*
        }

        impl Op {
            #[cfg(fuzzing)]
            pub const NAMES: &[&str] = &[$($name),*];

            pub fn named(name: &str) -> Option<Self> {
                match name {
                    $($name => Some(Self::$op),)*
                    _ => None,
                }
            }

            pub fn takes(self) -> &'static [Type] {
                match self {
                    $(Self::$op => &[$(Type::$type),*],)*
                }
            }

            pub fn gives(self) -> Type {
                match self {
                    $(Self::$op => Type::$result,)*
                }
            }

            /// In CUDA C++, with `$0`, `$1` and `$2` for its arguments.
            pub fn on_gpu(self) -> &'static str {
                match self {
                    $(Self::$op => $cuda,)*
                }
            }

            /// For a whole block, since a loop of a fixed length is the fastest.
            #[inline(always)]
            pub fn run<T: Real>(self, registers: &mut Registers<T>, from: [usize; 3], to: usize) {
                let mut from = from.into_iter();
                match self {
                    $(Self::$op => {
                        $(let $arg = &of_type!(registers, $type).all[from.next().unwrap_or(0)].0;)*
                        fill_block(&mut of_type!(registers, $result).spare.0, |pair| {
                            $(let $arg = $arg[pair];)*
                            $cpu
                        });
                        let File { all, spare } = &mut of_type!(registers, $result);
                        std::mem::swap(&mut all[to], spare);
                    })*
                }
            }
        }
    };
}

operations! {
    Add "add" (a: Real, b: Real) -> Real, "$0 + $1", a + b;
    Sub "sub" (a: Real, b: Real) -> Real, "$0 - $1", a - b;
    Mul "mul" (a: Real, b: Real) -> Real, "$0 * $1", a * b;
    Div "div" (a: Real, b: Real) -> Real, "$0 / $1", a / b;
    Fmod "fmod" (a: Real, b: Real) -> Real, "fmod($0, $1)", a % b;
    Pow "pow" (a: Real, b: Real) -> Real, "pow($0, $1)", a.powf(b);
    Atan2 "atan2" (a: Real, b: Real) -> Real, "atan2($0, $1)", a.atan2(b);
    Max "max" (a: Real, b: Real) -> Real, "$0 > $1 || $0 != $0 ? $0 : $1", if (a > b) | a.is_nan() { a } else { b };
    Min "min" (a: Real, b: Real) -> Real, "$0 < $1 || $0 != $0 ? $0 : $1", if (a < b) | a.is_nan() { a } else { b };
    Neg "neg" (a: Real) -> Real, "-$0", -a;
    Abs "abs" (a: Real) -> Real, "fabs($0)", a.abs();
    Sign "sign" (a: Real) -> Real, "($0 > 0) - ($0 < 0)", truth::<T>(a > T::zero()) - truth(a < T::zero());
    Floor "floor" (a: Real) -> Real, "floor($0)", a.floor();
    Recip "reciprocal" (a: Real) -> Real, "1 / $0", a.recip();
    Sqrt "sqrt" (a: Real) -> Real, "sqrt($0)", a.sqrt();
    Rsqrt "rsqrt" (a: Real) -> Real, "rsqrt($0)", a.sqrt().recip();
    Exp "exp" (a: Real) -> Real, "exp($0)", a.exp();
    Expm1 "expm1" (a: Real) -> Real, "expm1($0)", a.exp_m1();
    Log "log" (a: Real) -> Real, "log($0)", a.ln();
    Log1p "log1p" (a: Real) -> Real, "log1p($0)", a.ln_1p();
    Sin "sin" (a: Real) -> Real, "sin($0)", a.sin();
    Cos "cos" (a: Real) -> Real, "cos($0)", a.cos();
    Acos "acos" (a: Real) -> Real, "acos($0)", a.acos();
    Tanh "tanh" (a: Real) -> Real, "tanh($0)", a.tanh();
    Sigmoid "sigmoid" (a: Real) -> Real, "1 / (1 + exp(-$0))", (T::one() + (-a).exp()).recip();
    Erf "erf" (a: Real) -> Real, "erf($0)", T::of(erf(a.widened()));
    Erfc "erfc" (a: Real) -> Real, "erfc($0)", T::of(erfc(a.widened()));
    /// Rounds to float32.
    Single "single" (a: Real) -> Real, "(f32)$0", T::of((a.widened() as f32).into());
    Less "less" (a: Real, b: Real) -> Real, "$0 < $1", truth(a < b);
    AtMost "at_most" (a: Real, b: Real) -> Real, "$0 <= $1", truth(a <= b);
    Equal "equal" (a: Real, b: Real) -> Real, "$0 == $1", truth(a == b);
    Select "select" (c: Real, a: Real, b: Real) -> Real, "$0 != 0 ? $1 : $2", if c != T::zero() { a } else { b };
    /// The value of the first, with the derivatives of the second.
    Carry "carry" (a: Real, _b: Real) -> Real, "$0", a;
    ToReal "real" (a: Integer) -> Real, "$0", T::of_integer(a);
    ToInteger "integer" (a: Real) -> Integer, "$0 == $0 ? (i64)$0 : 0", a.truncated();
    IntAdd "int_add" (a: Integer, b: Integer) -> Integer, "(u64)$0 + (u64)$1", a.wrapping_add(b);
    IntSub "int_sub" (a: Integer, b: Integer) -> Integer, "(u64)$0 - (u64)$1", a.wrapping_sub(b);
    IntMul "int_mul" (a: Integer, b: Integer) -> Integer, "(u64)$0 * (u64)$1", a.wrapping_mul(b);
    /// Rounds toward zero.
    IntDiv "int_div" (a: Integer, b: Integer) -> Integer, "$1 == 0 ? 0 : $0 / $1", if b == 0 { 0 } else { a.wrapping_div(b) };
    IntAnd "int_and" (a: Integer, b: Integer) -> Integer, "$0 & $1", a & b;
    IntXor "int_xor" (a: Integer, b: Integer) -> Integer, "$0 ^ $1", a ^ b;
    IntLess "int_less" (a: Integer, b: Integer) -> Real, "$0 < $1", truth(a < b);
    IntEqual "int_equal" (a: Integer, b: Integer) -> Real, "$0 == $1", truth(a == b);
    IntSelect "int_select" (c: Real, a: Integer, b: Integer) -> Integer, "$0 != 0 ? $1 : $2", if c != T::zero() { a } else { b };
    /// An index that is not from 0 to below `size` is bad input, and is taken as 0.
    Checked "checked" (a: Integer, size: Integer) -> Integer, "checked($0, $1)", if (0..size).contains(&a) { a } else { 0 };
}
