"""Tensors whose elements are the scalars of a program.

Each holds the scalars' numbers in a plain tensor, so torch itself does whatever moves elements.
A parameter, of which a function may read only a few, has a negative number until it is read.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .scalars import Program, Scalar

# The numbers of the parameters fall from these.
FIRST_PARAM = {"params": -1, "integer_params": -(1 << 40)}


class Symbolic(Tensor):
    numbers: Tensor
    program: Program

    def __new__(cls, program: Program, numbers: Tensor, dtype: torch.dtype) -> Symbolic:
        made = Tensor._make_wrapper_subclass(
            cls,
            numbers.shape,
            numbers.stride(),
            numbers.storage_offset(),
            dtype=dtype,
            device=numbers.device,
        )
        made.program, made.numbers = program, numbers
        return made

    def __init__(self, *_: object) -> None:
        pass

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise RuntimeError("a tensor of a NeighborReduce's function has no values outside it")

    @classmethod
    def of(cls, program: Program, scalars: Iterable[Scalar], like: Tensor) -> Symbolic:
        numbers = torch.tensor([scalar.number for scalar in scalars], dtype=torch.int64)
        return cls(program, numbers.view(like.shape), like.dtype)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"a pair's tensor of shape {list(self.shape)} and dtype {self.dtype}"

    def scalars(self, shape: Sequence[int] | None = None) -> list[Scalar]:
        numbers = self.numbers if shape is None else self.numbers.expand(shape)
        return [scalar_numbered(self.program, number) for number in numbers.flatten().tolist()]

    def as_constant(self) -> Tensor | None:
        if bool((self.numbers < 0).any()):
            return None
        values = [scalar.constant for scalar in self.scalars()]
        return None if None in values else torch.tensor(values, dtype=self.dtype).view(self.shape)

    def __getitem__(self, key: Any) -> Tensor:
        """Torch would read the value of an index with no axes, so each is applied here."""
        parts = list(key) if isinstance(key, tuple) else [key]
        for place, part in enumerate(parts):
            if isinstance(part, Symbolic) and part.dim() == 0 and part.dtype != torch.bool:
                before, after = parts[:place], parts[place + 1 :]
                is_from_end = any(each is ... for each in before)
                dim = self.dim() - 1 - _axes(after) if is_from_end else _axes(before)
                return self.index_select(dim, part[None]).squeeze(dim)[(*before, *after)]
        return super().__getitem__(key)


def _axes(parts: list[Any]) -> int:
    """How many these indices take."""
    masks = [part for part in parts if isinstance(part, Tensor) and part.dtype == torch.bool]
    taking = sum(
        part is not None and part is not ... and not isinstance(part, bool) for part in parts
    )
    return taking + sum(mask.dim() - 1 for mask in masks)


def _table_of(number: int) -> str:
    return "integer_params" if number <= FIRST_PARAM["integer_params"] else "params"


def scalar_numbered(program: Program, number: int) -> Scalar:
    if number >= 0:
        return program.scalars[number]
    return program.add(_table_of(number), literal=FIRST_PARAM[_table_of(number)] - number)


def indexed(source: Symbolic, indices: Sequence[Symbolic | None], like: Tensor) -> Symbolic:
    """As `aten.index`. Where the indices vary, it reads parameters by address, and picks others."""
    known = [None if index is None else index.as_constant() for index in indices]
    varying = {dim: it for dim, it in enumerate(indices) if it is not None and known[dim] is None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in varying.values()):
        raise NotImplementedError("a mask that depends on the pair gives no fixed shape")

    def with_indices(tensor: Tensor, given: dict[int, Tensor]) -> list[int]:
        zeros = {dim: torch.zeros_like(index.numbers) for dim, index in varying.items()}
        key = [(zeros | given).get(dim, index) for dim, index in enumerate(known)]
        numbers: list[int] = torch.ops.aten.index(tensor, key).flatten().tolist()
        return numbers

    program, numbers = source.program, source.numbers.contiguous()
    places = with_indices(torch.arange(numbers.numel()).view(numbers.shape), {})
    # For each varying axis: the checked index of each element, and the axis's size and stride.
    axes = []
    for dim, index in varying.items():
        own = index.numbers.flatten().view([-1 if it == dim else 1 for it in range(numbers.dim())])
        spread = own.expand([-1 if it == dim else size for it, size in enumerate(numbers.shape)])
        chosen = with_indices(spread, {dim: torch.arange(index.numel()).view(index.shape)})
        size = numbers.shape[dim]
        checked = [scalar_numbered(program, it).integer().apply("checked", size) for it in chosen]
        axes.append((checked, size, numbers.stride(dim)))

    def picked(place: int, element: int, axis: int) -> Scalar:
        if axis == len(axes):
            return scalar_numbered(program, int(numbers.view(-1)[place]))
        checked, size, stride = axes[axis]
        result = picked(place, element, axis + 1)
        for choice in range(1, size):
            result = (~checked[element].equals(choice)).pick(
                result, picked(place + choice * stride, element, axis + 1)
            )
        # It makes the index needed even if there is only one choice.
        return checked[element].equals(0).pick(result, result) if size == 1 else result

    layout = _address_layout(program, numbers, list(varying)) if varying else None
    if layout is None:
        return Symbolic.of(program, (picked(place, it, 0) for it, place in enumerate(places)), like)
    table, starts, shared, steps = layout
    reads = []
    for element, place in enumerate(places):
        moved = shared
        for (checked, _, _), step in zip(axes, steps, strict=True):
            moved = moved + checked[element] * step
        reads.append(program.add(f"{table}_at", moved + int(starts.view(-1)[place])))
    return Symbolic.of(program, reads, like)


def _address_layout(
    program: Program, numbers: Tensor, dims: list[int]
) -> tuple[str, Tensor, Scalar, list[int]] | None:
    """If these are parameters that lie evenly along the axes: their table, each one's address less
    a part that all share, that part, and the axes' steps."""
    low, high = int(numbers.min()), int(numbers.max())
    if high < 0 and _table_of(low) == _table_of(high):
        table, shared = _table_of(low), program.constant(0)
        starts = FIRST_PARAM[table] - numbers
    elif low >= 0:
        reads = [program.scalars[number] for number in numbers.flatten().tolist()]
        if not all(read.name.endswith("_at") and read.name == reads[0].name for read in reads):
            return None
        parts = [read.arguments[0].arguments for read in reads]
        table, shared = reads[0].name.removesuffix("_at"), parts[0][0]
        if any(part[0] is not shared for part in parts):
            return None
        starts = torch.tensor([part[1].constant for part in parts]).view(numbers.shape)
    else:
        return None
    steps = [starts.diff(dim=dim).unique().tolist() or [0] for dim in dims]
    if any(len(step) > 1 for step in steps):
        return None
    return table, starts, shared, [step[0] for step in steps]
