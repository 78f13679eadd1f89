"""Moving values along indices, in which -1 is padding."""

from typing import Any

import torch
from torch import Tensor

from ._arguments import checked_arguments


@checked_arguments
def gather(values: Tensor, index: Tensor, fill: int | float = 0) -> Tensor:
    """``values[index]``, with ``fill`` wherever ``index`` is -1.

    Use it on what ``radius_knn`` and a map's ``find`` return: plain indexing reads -1 as the last
    row, silently. It is differentiable in ``values``, and padding sends no gradient.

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
        if isinstance(fill, (complex, Tensor)):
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


def _gather_then_fill(values: Tensor, index: Tensor, fill: Any) -> Tensor:
    """For the fills that `masked_fill` takes and the operator does not."""
    missing = (index == -1).view(index.shape + (1,) * (values.dim() - 1))
    return take_rows(values, index, 0, True).masked_fill(missing, fill)


@checked_arguments
def scatter(values: Tensor, index: Tensor, size: int, reduce: str = "sum") -> Tensor:
    """Reduces ``values`` into ``size`` rows: the counterpart of :func:`gather`.

    The result is the same, bit for bit, on every run and device. It is differentiable in
    ``values``, to any order; of equal extremes, the first gets the gradient.

    Args:
        values: ``[*index.shape, ...]``, of any real dtype.
        index: int32 or int64, each element a row of the result, or -1 to skip its value.
        size: the number of rows. One that gets nothing is 0.
        reduce: ``"sum"``, ``"mean"``, ``"max"`` or ``"min"``. A NaN wins.

    Returns:
        ``[size, ...]``, in the dtype of ``values``, except that integers have a float32 mean and an
        int64 sum.
    """
    if reduce not in ["sum", "mean", "max", "min"]:
        raise ValueError(f'reduce must be "sum", "mean", "max" or "min", got "{reduce}"')
    _check_index(index)
    if values.is_complex():
        raise TypeError(f"values must be real, got {values.dtype}")
    return reduce_rows(values, index, size, reduce)


def reduce_rows(values: Tensor, index: Tensor, size: int, reduce: str) -> Tensor:
    """`scatter`, once its dtypes and `reduce` are checked."""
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
    return wide.to(values.dtype) if is_extreme or values.is_floating_point() else wide


@checked_arguments
def gather_sum(
    values: Tensor, index: Tensor, weights: Tensor | None = None, row_splits: Tensor | None = None
) -> Tensor:
    """For each row of ``index``, the weighted sum of the rows of ``values`` that it names.

    It is ``(weights[..., None] * gather(values, index)).sum(1)``, but neither this pass nor the
    backward one holds a row of ``values`` for each pair. It is differentiable in ``values`` and
    ``weights``, to any order.

    Args:
        values: ``[N, ...]``, floats. Half types are summed in float32.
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
    positions: Tensor = torch.ops.spatial_hash._group_indices(index, size, k)
    return positions


def _check_index(index: Tensor) -> None:
    if index.dtype != torch.int32 and index.dtype != torch.int64:
        raise TypeError(f"index must be int32 or int64, got {index.dtype}")
