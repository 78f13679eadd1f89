"""Moving values along indices, in which -1 is padding."""

from typing import Any

import torch
from torch import Tensor

from ._arguments import checked_arguments


@checked_arguments
def gather(values: Tensor, index: Tensor, fill: int | float = 0) -> Tensor:
    """``values[index]``, with ``fill`` wherever ``index`` is -1.

    Use it on what ``radius_knn`` and a map's ``find`` return. It is differentiable in ``values``.

    Args:
        values: ``[N, ...]``, of any dtype.
        index: int32 or int64 of any shape, each element a row of ``values`` or -1.
        fill: the number that stands for a missing row.

    Returns:
        ``[*index.shape, ...]``, in the dtype of ``values``.
    """
    if values.dim() == 0:
        raise ValueError("values must have shape [N, ...], got []")
    _check_index(index)
    if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript must not compile the inner test.
        if values.is_quantized or not _is_plain(fill):
            return _gather_then_fill(values, index, fill)
    return take_rows(values, index, fill, True)


def take_rows(values: Tensor, index: Tensor, fill: int | float, strict: bool) -> Tensor:
    """Unless it is `strict`, any entry that is no row reads as `fill`."""
    # TorchScript gives a number to an operator only once it knows which kind it is.
    if isinstance(fill, int):
        rows: Tensor = torch.ops.spatial_hash._gather(values, index, fill, strict)
    else:
        rows = torch.ops.spatial_hash._gather(values, index, fill, strict)
    return rows


def _is_plain(fill: Any) -> bool:
    return isinstance(fill, float) or (isinstance(fill, int) and fill < 1 << 63)


def _gather_then_fill(values: Tensor, index: Tensor, fill: Any) -> Tensor:
    """For what `masked_fill` takes and the operator does not, such as NumPy's numbers."""
    missing = index == -1
    if values.is_quantized:
        rows = values.index_select(0, index.masked_fill(missing, 0).flatten())
        rows = rows.view(index.shape + values.shape[1:])
    else:
        rows = take_rows(values, index, 0, True)
    return rows.masked_fill(missing.view(index.shape + (1,) * (values.dim() - 1)), fill)


@checked_arguments
def scatter(values: Tensor, index: Tensor, size: int, reduce: str = "sum") -> Tensor:
    """Reduces ``values`` into ``size`` rows: the counterpart of :func:`gather`.

    The result is the same, bit for bit, on every run, device and number of threads. It is
    differentiable in ``values``; of equal extremes, the first gets the gradient.

    Args:
        values: ``[*index.shape, ...]``, of any real dtype.
        index: int32 or int64, each element a row of the result, or -1 to skip its value.
        size: the number of rows. One that gets nothing is 0.
        reduce: ``"sum"``, ``"mean"``, ``"max"`` or ``"min"``. A NaN wins, in its channel.

    Returns:
        ``[size, ...]``, in the dtype of ``values``, except that integers and bools have a float32
        mean and an int64 sum.
    """
    if reduce not in ["sum", "mean", "max", "min"]:
        raise ValueError(f'reduce must be "sum", "mean", "max" or "min", got "{reduce}"')
    _check_index(index)
    if values.is_complex():
        raise TypeError(f"values must be real, got {values.dtype}")
    return reduce_rows(values, index, size, reduce)


def reduce_rows(values: Tensor, index: Tensor, size: int, reduce: str) -> Tensor:
    """`scatter`, once its dtypes and `reduce` are checked."""
    if not torch.jit.is_scripting():  # noqa: SIM102
        if _is_traced(size):
            return _run_scripted(_reduce_to_traced_size, values, index, size, reduce)
    if values.is_floating_point():
        wide = values if values.element_size() >= 4 else values.float()
    else:
        wide = values.float() if reduce == "mean" else values.long()
    is_extreme = reduce in ["max", "min"]
    if is_extreme and values.dtype == torch.uint64:
        # As int64, the upper half of uint64 would rank lowest.
        sign = -0x7FFFFFFFFFFFFFFF - 1
        result, sources = torch.ops.spatial_hash._scatter(wide ^ sign, index, size, reduce)
        wide = (result ^ sign).masked_fill(sources < 0, 0)
    else:
        wide, _ = torch.ops.spatial_hash._scatter(wide, index, size, reduce)
    reduced: Tensor = wide.to(values.dtype) if is_extreme or values.is_floating_point() else wide
    return reduced


@checked_arguments
def gather_sum(
    values: Tensor, index: Tensor, weights: Tensor | None = None, row_splits: Tensor | None = None
) -> Tensor:
    """For each row of ``index``, the weighted sum of the rows of ``values`` that it names.

    It is ``(weights[..., None] * gather(values, index)).sum(1)``, but neither this pass nor the
    backward one holds a row of ``values`` for each pair. It is differentiable in ``values`` and
    ``weights``.

    Args:
        values: ``[N, ...]``, floats. Sums are in their dtype, or in float32 for half types.
        index: int32 or int64 ``[Q, K]``, or ``[E]`` with ``row_splits``. -1 is skipped, whatever
            its weight.
        weights: with the shape of ``index`` and the dtype of ``values``. By default all are 1.
        row_splits: ``[Q + 1]``, rising from 0 to E. Row ``q`` is then
            ``index[row_splits[q]:row_splits[q + 1]]``.

    Returns:
        ``[Q, ...]``, in the dtype of ``values``.
    """
    _check_index(index)
    if not values.is_floating_point():
        raise TypeError(f"values must be floats, got {values.dtype}")
    if weights is not None and weights.dtype != values.dtype:
        raise TypeError(
            f"weights must have the dtype of values, {values.dtype}, got {weights.dtype}"
        )
    if row_splits is None and index.dim() != 2:
        raise ValueError(f"index must have shape [Q, K], or [E] with row_splits, got {index.shape}")
    wide = values
    if values.element_size() < 4:
        wide, weights = values.float(), None if weights is None else weights.float()
    sums: Tensor = torch.ops.spatial_hash._gather_sum(wide, index, weights, row_splits)
    return sums.to(values.dtype)


@checked_arguments
def group_indices(index: Tensor, size: int, k: int) -> Tensor:
    """The first ``k`` positions at which ``index`` names each row, such as each voxel's points.

    Args:
        index: int32 or int64 ``[N]``, each element below ``size``, or -1 to skip it.
        size: the number of rows.
        k: the slots of each row. Further positions are dropped.

    Returns:
        int32 ``[size, k]``. Each row ascends, and is padded with -1.
    """
    _check_index(index)
    return first_positions(index, size, k)


def first_positions(index: Tensor, size: int, k: int) -> Tensor:
    """`group_indices`, once its dtype is checked."""
    if not torch.jit.is_scripting():  # noqa: SIM102
        if _is_traced(size):
            return _run_scripted(_positions_of_traced_size, index, size, k)
    positions: Tensor = torch.ops.spatial_hash._group_indices(index, size, k)
    return positions


# In `torch.jit.trace` a size that comes from a shape is a tensor. Given to an operator it becomes a
# constant, but a scripted function reads it on each run.


def _is_traced(size: Any) -> bool:
    return isinstance(size, Tensor) and torch.jit.is_tracing()


def _run_scripted(function: Any, *arguments: Any) -> Tensor:
    result: Tensor = torch.jit.script(function)(*arguments)
    return result


def _reduce_to_traced_size(values: Tensor, index: Tensor, size: Tensor, reduce: str) -> Tensor:
    return reduce_rows(values, index, int(size), reduce)


def _positions_of_traced_size(index: Tensor, size: Tensor, k: int) -> Tensor:
    return first_positions(index, int(size), k)


def _check_index(index: Tensor) -> None:
    if index.dtype != torch.int32 and index.dtype != torch.int64:
        raise TypeError(f"index must be int32 or int64, got {index.dtype}")
