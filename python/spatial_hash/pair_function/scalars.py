"""A program under construction, and its scalars. `src/pair_function/stored.rs` has the format."""

from __future__ import annotations

from collections.abc import Sequence

VERSION = 1
_FLAGS = {"less", "at_most", "equal", "int_less", "int_equal"}
_INTEGERS = {"whole", "integer", "checked", "integers", "query_integers"}
_INTEGERS |= {"integer_params", "integer_params_at"}
_INTEGERS |= {f"int_{name}" for name in ("add", "sub", "mul", "div", "and", "xor", "select")}


class Program:
    def __init__(self) -> None:
        self.scalars: list[Scalar] = []
        self._known: dict[tuple[object, ...], Scalar] = {}
        # Torch pads with zeros, so the scalar numbered 0 is one.
        self.constant(0.0)

    def add(self, name: str, *arguments: Scalar, literal: float | None = None) -> Scalar:
        key = name, repr(literal), *(argument.number for argument in arguments)
        if key not in self._known:
            self._known[key] = Scalar(self, len(self.scalars), name, arguments, literal)
            self.scalars.append(self._known[key])
        return self._known[key]

    def constant(self, value: float) -> Scalar:
        if isinstance(value, int) and not isinstance(value, bool):
            return self.add("whole", literal=value)
        return self.add("number", literal=float(value))

    def stored(self, widths: Sequence[int], outputs: Sequence[Scalar]) -> str:
        """The text of what the outputs need."""
        needed = {output.number for output in outputs}
        for scalar in reversed(self.scalars):
            if scalar.number in needed:
                needed.update(argument.number for argument in scalar.arguments)
        places = {number: place for place, number in enumerate(sorted(needed))}
        lines: list[list[object]] = [[VERSION, *widths]]
        for scalar in (self.scalars[number] for number in places):
            literals = [] if scalar.literal is None else [scalar.literal]
            lines.append([scalar.name, *literals, *(places[it.number] for it in scalar.arguments)])
        lines += [["out", places[output.number]] for output in outputs]
        return "\n".join(" ".join(map(str, line)) for line in lines)


class Scalar:
    """A real or an integer. A bool is a real 0 or 1. Operators keep the type of their left side."""

    def __init__(
        self,
        program: Program,
        number: int,
        name: str,
        arguments: tuple[Scalar, ...],
        literal: float | None,
    ) -> None:
        self.program, self.number = program, number
        self.name, self.arguments, self.literal = name, arguments, literal
        self.is_integer = name in _INTEGERS
        self.is_flag = name in _FLAGS or (name == "number" and literal in (0, 1))

    @property
    def constant(self) -> float | None:
        return self.literal if self.name in ("number", "whole") else None

    def real(self) -> Scalar:
        if not self.is_integer:
            return self
        if self.constant is not None:
            return self.program.constant(float(self.constant))
        return self.arguments[0] if self._is_flag_as_integer() else self.apply("real")

    def integer(self) -> Scalar:
        if self.is_integer:
            return self
        if self.constant is not None and abs(self.constant) < 2**63:
            return self.program.constant(int(self.constant))
        return self.apply("integer")

    def flag(self) -> Scalar:
        if self._is_flag_as_integer():
            return self.arguments[0]
        return self if self.is_flag else ~self.equals(0)

    def _is_flag_as_integer(self) -> bool:
        return self.name == "integer" and self.arguments[0].is_flag

    def alike(self, other: Scalar | float) -> Scalar:
        other = other if isinstance(other, Scalar) else self.program.constant(other)
        return other.integer() if self.is_integer else other.real()

    def apply(self, name: str, *others: Scalar | float) -> Scalar:
        return self.program.add(name, self, *map(self.alike, others))

    def _typed(self, name: str, other: Scalar | float) -> Scalar:
        return self.apply("int_" * self.is_integer + name, other)

    def __add__(self, other: Scalar | float) -> Scalar:
        return self._typed("add", other)

    def __sub__(self, other: Scalar | float) -> Scalar:
        return self._typed("sub", other)

    def __mul__(self, other: Scalar | float) -> Scalar:
        return self if self.alike(other).constant == 1 else self._typed("mul", other)

    def __truediv__(self, other: Scalar | float) -> Scalar:
        return self.apply("div", other)

    def __neg__(self) -> Scalar:
        return self.alike(0) - self if self.is_integer else self.apply("neg")

    def __lt__(self, other: Scalar | float) -> Scalar:
        return self._typed("less", other)

    def __gt__(self, other: Scalar | float) -> Scalar:
        return self.alike(other) < self

    def __le__(self, other: Scalar | float) -> Scalar:
        return ~(self > other) if self.is_integer else self.apply("at_most", other)

    def __ge__(self, other: Scalar | float) -> Scalar:
        return self.alike(other) <= self

    def equals(self, other: Scalar | float) -> Scalar:
        return self._typed("equal", other)

    def __invert__(self) -> Scalar:
        return self.flag().equals(0)

    def __and__(self, other: Scalar) -> Scalar:
        return _as_flag(self.flag() * other.flag())

    def __or__(self, other: Scalar) -> Scalar:
        return _as_flag(self.flag().apply("max", other.flag()))

    def __xor__(self, other: Scalar) -> Scalar:
        return ~self.flag().equals(other.flag())

    def pick(self, chosen: Scalar, other: Scalar | float) -> Scalar:
        """`chosen` where this holds."""
        return self.program.add(
            "int_" * chosen.is_integer + "select", self.flag(), chosen, chosen.alike(other)
        )

    def detached(self) -> Scalar:
        return self if self.is_integer or self.is_flag else self.apply("carry", 0)


def _as_flag(scalar: Scalar) -> Scalar:
    scalar.is_flag = True
    return scalar
