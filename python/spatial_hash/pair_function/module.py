"""`NeighborReduce`: packs its arguments for the operator, and unpacks the results."""

import operator
import uuid
from collections.abc import Callable
from typing import Any, Final

import torch
from torch import Tensor

from .._arguments import checked_arguments
from .._derivatives import is_tracked
from ..indexing import gather
from ..periodic import axis_flags
from ..search import split_radius

# A program, and for each of its results the code of a dtype and then the shape.
Traced = tuple[str, list[list[int]]]


def _dtypes() -> list[torch.dtype]:
    """By their codes in a signature. Saved models hold those."""
    return [
        torch.float32, torch.float64, torch.float16, torch.bfloat16,
        torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool,
    ]  # fmt: skip


class NeighborReduce(torch.nn.Module):
    """Reduces a function of each pair over every query's neighbours, and stores no pair.

    The function is called as ``function(offset, *query_values[q], *values[j], *params)``, where
    ``offset`` is neighbour minus query.

    >>> def poly6(offset, mass, h):
    ...     return mass * (h * h - offset.square().sum()) ** 3
    >>> points, mass = torch.rand(1000, 3), torch.ones(1000)
    >>> NeighborReduce(poly6)(points, 0.1, values=[mass], params=[torch.tensor(0.1)]).shape
    torch.Size([1000])

    Args:
        function: in torch's operators. It returns a tensor, or a tuple of them.
        reduce: ``"sum"``, ``"mean"``, ``"max"`` or ``"min"``, as in :func:`scatter`. Sums are
            kept in the points' dtype.
    """

    _gives_list: Final[bool]
    _traced: dict[str, Traced]

    @checked_arguments
    def __init__(self, function: Callable[..., Any], reduce: str = "sum") -> None:
        super().__init__()
        if not callable(function):
            raise TypeError(f"function must be callable, got {function!r}")
        if reduce not in ("sum", "mean", "max", "min"):
            raise ValueError(f'reduce must be "sum", "mean", "max" or "min", got {reduce!r}')
        # Not as a submodule, which TorchScript would compile.
        vars(self)["function"] = function
        self.reduce = reduce
        self._traced = {}
        self._gives_list = False
        # A compiled graph is told apart by it from one that has another function.
        self._identity = uuid.uuid4().hex

    @checked_arguments
    def forward(  # type: ignore[no-untyped-def]
        self,
        points: Tensor,
        radius: float | int | Tensor,
        queries: Tensor | None = None,
        values: list[Tensor] | None = None,
        query_values: list[Tensor] | None = None,
        params: list[Tensor] | None = None,
        batch: Tensor | None = None,
        query_batch: Tensor | None = None,
        exclude_self: bool = False,
        cell: Tensor | None = None,
        pbc: bool | int | list[bool] | tuple[bool, bool, bool] | Tensor = True,
    ):
        """The result is ``[Q, ...]``, or a list of those. It never waits for the device.

        Args:
            radius: a number or, with no ``cell``, a tensor ``[Q]``. It gets no gradient.
            values: tensors ``[N, ...]``. Floats have the dtype of ``points``, and half types are
                computed and returned as float32.
            query_values: tensors ``[Q, ...]``.
            params: tensors that every pair gets whole.
            cell: a periodic box, as in :func:`radius_count`. On CUDA a bad one gives NaN, or -1 in
                integers.

        The other arguments are those of :func:`radius_search`.
        """
        centres = points if queries is None else queries
        if points.dim() != 2 or centres.dim() != 2 or points.shape[1] < 1 or points.shape[1] > 3:
            raise ValueError(
                "points and queries must have shape [N, D] with D of 1 to 3, "
                f"got {points.shape} and {centres.shape}"
            )
        signature = _described("points", points, points, 1)
        own, own_integers = _packed("query_values", query_values, points, centres, signature)
        other, other_integers = _packed("values", values, points, points, signature)
        whole, whole_integers = _packed("params", params, points, None, signature)
        if torch.jit.is_scripting():
            if str(signature) not in self._traced:
                raise RuntimeError(
                    "this NeighborReduce was not traced with these shapes and dtypes: call it with "
                    "them before it is scripted"
                )
            (program, layouts), gives_list = self._traced[str(signature)], self._gives_list
        else:
            (program, layouts), gives_list = self._trace(self._identity, *signature)

        cells: Tensor | None = None
        if cell is not None and is_tracked(cell):
            cells = _cell_of_each(cell, centres, batch if queries is None else query_batch)
        (number, radii), (flags, pbc_tensor) = (
            split_radius(radius, points, queries, cell),
            axis_flags(pbc),
        )
        floats, integers, _ = torch.ops.spatial_hash._neighbor_reduce(
            points, number, radii, queries, batch, query_batch, exclude_self, cell, flags,
            pbc_tensor, program, "sum" if self.reduce == "mean" else self.reduce, other, own, whole,
            cells, other_integers, own_integers, whole_integers,
        )  # fmt: skip
        results = _unpacked(floats, integers, layouts, self.reduce)
        if not torch.jit.is_scripting():
            return results if gives_list else results[0]
        if self._gives_list:
            return results
        else:
            return results[0]

    def _trace(self, identity: str, *signature: int) -> tuple[Traced, bool]:
        if (key := str(list(signature))) not in self._traced:
            # Not at import, to which the tracer would add.
            from .tracer import trace

            real, dims, lists = _specs(signature)
            program, results, gives_list = trace(
                vars(self)["function"], real, dims, lists, self.reduce == "mean"
            )
            if self._traced and gives_list != self._gives_list:
                raise RuntimeError("NeighborReduce's function must always return a tuple, or never")
            self._gives_list = gives_list  # type: ignore[misc]
            self._traced[key] = program, [[_dtypes().index(it), *shape] for it, shape in results]
        return self._traced[key], self._gives_list

    # What `torch.compiler.assume_constant_result` does, which would import the whole compiler.
    _trace._dynamo_marked_constant = True  # type: ignore[attr-defined]

    def extra_repr(self) -> str:
        return f"{getattr(self.function, '__name__', self.function)}, reduce={self.reduce!r}"


def _described(name: str, tensor: Tensor, points: Tensor, skipped_axes: int) -> list[int]:
    """The code of its dtype, the number of its other axes, and their sizes."""
    if tensor.dtype not in _dtypes() or (
        tensor.is_floating_point() and tensor.dtype != points.dtype
    ):
        raise ValueError(
            f"{name} must hold integers, bools, or floats of the points' dtype, {points.dtype}, "
            f"got {tensor.dtype}"
        )
    if tensor.device != points.device:
        raise ValueError(
            f"{name} must be on the device of points, {points.device}, got {tensor.device}"
        )
    sizes = list(tensor.shape[skipped_axes:])
    if not torch.jit.is_scripting():
        # A program has fixed widths, whatever else a compiled graph leaves open.
        sizes = [operator.index(size) for size in sizes]
    return [_dtypes().index(tensor.dtype), len(sizes)] + sizes  # noqa: RUF005  For TorchScript.


def _packed(
    name: str,
    tensors: list[Tensor] | None,
    points: Tensor,
    rows: Tensor | None,
    signature: list[int],
) -> tuple[Tensor | None, Tensor | None]:
    """The floats side by side, and the others. It adds their number and kinds to the signature."""
    if tensors is None:
        signature.append(0)
        return None, None
    if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript must not compile the inner test.
        if isinstance(tensors, Tensor):
            raise TypeError(f"{name} must be a list of tensors")
    signature.append(len(tensors))
    floats: list[Tensor] = []
    integers: list[Tensor] = []
    for number, tensor in enumerate(tensors):
        if rows is not None and (tensor.dim() == 0 or tensor.shape[0] != rows.shape[0]):
            raise ValueError(
                f"{name}[{number}] must have {rows.shape[0]} rows, got shape {tensor.shape}"
            )
        signature.extend(_described(f"{name}[{number}]", tensor, points, 0 if rows is None else 1))
        flat = tensor.flatten() if rows is None else tensor.unsqueeze(-1).flatten(1)
        if tensor.is_floating_point():
            floats.append(flat)
        else:
            integers.append(flat.long())
    return _joined(floats), _joined(integers)


def _joined(tensors: list[Tensor]) -> Tensor | None:
    if len(tensors) == 0:
        return None
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, -1)


def _specs(signature: tuple[int, ...]) -> tuple[torch.dtype, int, list[list[Any]]]:
    """The dtype that floats are computed in, the points' axes, and what the three lists hold."""
    numbers = iter(signature)

    def spec() -> tuple[torch.dtype, tuple[int, ...]]:
        dtype = _dtypes()[next(numbers)]
        is_half = dtype in (torch.float16, torch.bfloat16)
        return torch.float32 if is_half else dtype, tuple(
            next(numbers) for _ in range(next(numbers))
        )

    real, (dims,) = spec()
    if not real.is_floating_point:
        raise ValueError(f"points must be float16, bfloat16, float32 or float64, got {real}")
    return real, dims, [[spec() for _ in range(next(numbers))] for _ in range(3)]


def _cell_of_each(cell: Tensor, queries: Tensor, batch: Tensor | None) -> Tensor:
    if cell.dim() == 3 and batch is not None:
        # An item that has no cell is for the search to report.
        return gather(cell, batch.long().clamp(0, cell.shape[0] - 1))
    return cell.flatten().expand(queries.shape[0], -1)


def _unpacked(
    floats: Tensor, integers: Tensor, layouts: list[list[int]], reduce: str
) -> list[Tensor]:
    results: list[Tensor] = []
    starts = [0, 0]
    for layout in layouts:
        code, shape, width = layout[0], layout[1:], 1
        for size in shape:
            width *= size
        is_integer = code >= 4
        source = integers if is_integer else floats
        start = starts[int(is_integer)]
        starts[int(is_integer)] = start + width
        result = (
            source if len(layouts) == 1 and not is_integer else source[:, start : start + width]
        )
        if reduce == "mean":
            result = result / integers[:, -1:].clamp(min=1)
        if is_integer and reduce != "sum":
            result = result.to(torch.float32 if reduce == "mean" else _dtypes()[code])
        elif code == 0:
            result = result.float()
        results.append(result.reshape([source.shape[0]] + shape))  # noqa: RUF005  For TorchScript.
    return results
