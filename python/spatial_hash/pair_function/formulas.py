"""Torch's operators in scalars, by their names in ATen. Each has torch's own gradient."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from .scalars import Scalar

Formula = Callable[..., Scalar]


def _unary(name: str) -> Formula:
    return lambda x: x.apply(name)


def _integer_power(base: Scalar, exponent: Scalar) -> Scalar:
    result, square = base.alike(1), base
    for bit in range(63):
        result = exponent.apply("int_and", 1 << bit).pick(result * square, result)
        square = square * square
    return ((exponent < 0) & ~_abs(base).equals(1)).pick(base.alike(0), result)


def _power(base: Scalar, exponent: Scalar) -> Scalar:
    power = exponent.constant
    if base.is_integer and (power is None or not 0 <= power <= 64):
        return _integer_power(base, exponent)
    if power is not None and abs(power) <= 64 and power == int(power):
        if power < 0:
            # In this order, no step overflows before the result or its gradient does.
            return _power(base.apply("reciprocal"), exponent.alike(-power))
        if power < 2:
            return base if power == 1 else base.alike(1)
        root = _power(base, exponent.alike(power // 2))
        return root * root * base if power % 2 else root * root
    if power in (0.5, -0.5):
        return base.apply("sqrt" if power == 0.5 else "rsqrt")
    return base.apply("pow", exponent)


def _quotient(a: Scalar, b: Scalar) -> Scalar:
    """Of integers, toward zero. A divisor of 0 is reported as a bad index is."""
    return a.apply("int_div", b) + b.equals(0).integer().apply("checked", 1)


def _fmod(a: Scalar, b: Scalar) -> Scalar:
    return a - _quotient(a, b) * b if a.is_integer else a.apply("fmod", b)


def _remainder(a: Scalar, b: Scalar) -> Scalar:
    rest = _fmod(a, b)
    return (~rest.equals(0) & ((rest < 0) ^ (b < 0))).pick(rest + b, rest)


def _trunc(x: Scalar) -> Scalar:
    return x if x.is_integer else x.apply("sign") * x.apply("abs").apply("floor")


def _divide(a: Scalar, b: Scalar, rounding_mode: str | None = None) -> Scalar:
    if rounding_mode is None:
        return a / b
    if rounding_mode == "trunc":
        return _quotient(a, b) if a.is_integer else _trunc(a / b)
    whole = a - _remainder(a, b)
    if a.is_integer:
        return _quotient(whole, b)
    return b.equals(0).pick(a / b, whole / b + 0.5).apply("floor")


def _maximum(a: Scalar, b: Scalar) -> Scalar:
    return (a < b).pick(b, a) if a.is_integer else a.apply("max", b)


def _minimum(a: Scalar, b: Scalar) -> Scalar:
    return (b < a).pick(b, a) if a.is_integer else a.apply("min", b)


def _clamp(x: Scalar, low: Scalar | None = None, high: Scalar | None = None) -> Scalar:
    """At a bound, `x` gets all of the gradient."""
    for bound, is_past in [(low, operator.lt), (high, operator.gt)]:
        if bound is not None:
            is_known = bound.constant is not None and not math.isnan(bound.constant)
            takes = is_past(x, bound) if is_known else is_past(x, bound) | ~bound.equals(bound)
            x = takes.pick(bound, x)
    return x


def _softplus(x: Scalar, beta: Scalar | float = 1, threshold: Scalar | float = 20) -> Scalar:
    is_linear = x * beta > threshold
    # What is not picked must not overflow, or its gradient would be NaN.
    return is_linear.pick(x, (~is_linear).pick(x * beta, 0).apply("exp").apply("log1p") / beta)


def _abs(x: Scalar) -> Scalar:
    return (x < 0).pick(-x, x) if x.is_integer else x.apply("abs")


ELEMENTWISE: dict[str, Formula] = {
    **{
        name: _unary(name)
        for name in [
            *["reciprocal", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "acos"],
            *["tanh", "sigmoid", "erf", "erfc"],
        ]
    },
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": operator.mul,
    "div": _divide,
    "floor_divide": functools.partial(_divide, rounding_mode="floor"),
    "fmod": _fmod,
    "remainder": _remainder,
    "pow": _power,
    "neg": operator.neg,
    "abs": _abs,
    "sign": lambda x: x.real().apply("sign"),
    "sgn": lambda x: x.real().apply("sign"),
    "floor": lambda x: x if x.is_integer else x.apply("floor"),
    "ceil": lambda x: x if x.is_integer else -(-x).apply("floor"),
    "trunc": _trunc,
    "tan": lambda x: x.apply("sin") / x.apply("cos"),
    "atan": lambda x: x.apply("atan2", 1),
    "atan2": lambda a, b: a.apply("atan2", b),
    "log2": lambda x: x.apply("log") / math.log(2),
    "log10": lambda x: x.apply("log") / math.log(10),
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "relu": lambda x: (x <= 0).pick(x.alike(0), x),
    "leaky_relu": lambda x, slope=0.01: (x > 0).pick(x, x * slope),
    "silu": lambda x: x * x.apply("sigmoid"),
    "softplus": _softplus,
    "lerp": lambda a, b, share: (share < 0.5).pick(a + share * (b - a), b + (share - 1) * (b - a)),
    "where": lambda condition, a, b: condition.pick(a, b),
    "masked_fill": lambda x, mask, value: mask.pick(value, x),
    "detach": Scalar.detached,
    "bitwise_and": lambda a, b: a.apply("int_and", b) if a.is_integer else a & b,
    "bitwise_xor": lambda a, b: a.apply("int_xor", b) if a.is_integer else a ^ b,
    "bitwise_or": lambda a, b: a + b - a.apply("int_and", b) if a.is_integer else a | b,
    "bitwise_not": lambda x: -x - 1 if x.is_integer else ~x,
}

# These give a bool, whatever type they compute in.
TESTS: dict[str, Formula] = {
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "eq": Scalar.equals,
    "ne": lambda a, b: ~a.equals(b),
    "isnan": lambda x: ~x.equals(x),
    "isinf": lambda x: x.real().apply("abs").equals(math.inf),
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "logical_not": operator.invert,
}


def total(terms: Sequence[Scalar]) -> Scalar:
    return functools.reduce(operator.add, terms)


def _extreme(terms: Sequence[Scalar], of_two: Formula) -> Scalar:
    """Equal ones share the gradient."""
    best = functools.reduce(of_two, terms)
    if best.is_integer:
        return best
    ties = [term.equals(best) for term in terms]
    shared = total([tie.pick(term, 0) for tie, term in zip(ties, terms, strict=True)]) / total(ties)
    return best.apply("carry", shared)


def _norm(terms: Sequence[Scalar], order: float) -> Scalar:
    """Both derivatives are 0 at 0."""
    sizes = [term if order == 2 else _abs(term) for term in terms]
    if math.isinf(order):
        return _extreme(sizes, _maximum if order > 0 else _minimum)
    if order == 0:
        return total([size.flag() for size in sizes])
    if order == 1:
        return total(sizes)
    if order == 2:
        summed = total([size * size for size in sizes])
    else:
        summed = total([_power_of_size(size, order) for size in sizes])
    return _power_of_size(summed, 1 / order)


def _power_of_size(size: Scalar, power: float) -> Scalar:
    is_zero = size.equals(0)
    at_zero = size.alike(0 if power > 0 else math.inf)
    return is_zero.pick(at_zero, _power(is_zero.pick(size.alike(1), size), size.alike(power)))


# Each takes the terms, which are at least one, and the arguments by name.
REDUCTIONS: dict[str, Formula] = {
    "sum": lambda terms, _: total(terms),
    "mean": lambda terms, _: total(terms) / len(terms),
    "prod": lambda terms, _: functools.reduce(operator.mul, terms),
    "amax": lambda terms, _: _extreme(terms, _maximum),
    "amin": lambda terms, _: _extreme(terms, _minimum),
    "any": lambda terms, _: functools.reduce(operator.or_, terms),
    "all": lambda terms, _: functools.reduce(operator.and_, terms),
    "linalg_vector_norm": lambda terms, named: _norm(terms, named.get("ord", 2)),
}
