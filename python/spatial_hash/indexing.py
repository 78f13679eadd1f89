"""Indexing that knows what -1 means."""

import torch
from torch import Tensor

from ._arguments import checked_arguments
from .containers.rows import read_rows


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
    if index.dtype != torch.int32 and index.dtype != torch.int64:
        raise TypeError(f"index must be int32 or int64, got {index.dtype}")
    row_shape = list(values.shape[1:])
    if values.shape[0] == 0:
        # Padding needs a row to read, which no other index may reach.
        index = index.masked_fill(index == 0, 1)
        values = torch.cat([values, values.new_zeros([1] + row_shape)])  # noqa: RUF005
    missing = (index == -1).reshape(-1)
    safe_index = index.reshape(-1).masked_fill(missing, 0)
    if _is_only_stored(values):
        # Selecting zeros raises for a row that does not exist, which `read_rows` would fill.
        zeros = index.new_zeros([1]).expand(values.shape[0]).index_select(0, safe_index)
        rows = read_rows(values, (index.reshape(-1) + zeros).int(), fill)
        return rows.view(list(index.shape) + row_shape)
    rows = values.index_select(0, safe_index)
    missing = missing.view([-1] + [1 for _ in row_shape])
    # TorchScript needs to be told which of the two it is.
    if isinstance(fill, int):
        rows = rows.masked_fill(missing, fill)
    else:
        rows = rows.masked_fill(missing, fill)
    return rows.view(list(index.shape) + row_shape)


def _is_only_stored(values: Tensor) -> bool:
    """Whether torch lacks the kernels to index and fill this dtype."""
    if values.is_floating_point():
        return values.element_size() == 1
    return values.dtype in [torch.uint16, torch.uint32, torch.uint64]
