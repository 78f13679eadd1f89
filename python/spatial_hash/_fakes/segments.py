import torch
from torch import Tensor

from .register import register_fake

# `register_fake` lets an argument named `row_splits` be on any device, so here it is `splits`.


@register_fake("spatial_hash::_gather")
def _gather(values: Tensor, index: Tensor, fill: float, strict: bool) -> Tensor:
    return values.new_empty((*index.shape, *values.shape[1:]))


@register_fake("spatial_hash::_scatter")
def _scatter(values: Tensor, index: Tensor, size: int, reduce: str) -> tuple[Tensor, Tensor]:
    shape = (size, *values.shape[index.dim() :])
    detail = {"sum": (0,), "mean": (size,)}.get(reduce, shape)
    return values.new_empty(shape), values.new_empty(detail, dtype=torch.int32)


@register_fake("spatial_hash::_scatter_backward")
def _scatter_backward(values: Tensor, index: Tensor, detail: Tensor, reduce: str) -> Tensor:
    return values.new_empty((*index.shape, *values.shape[1:]))


@register_fake("spatial_hash::_gather_sum")
def _gather_sum(
    values: Tensor, index: Tensor, weights: Tensor | None, splits: Tensor | None
) -> Tensor:
    rows = index.shape[:-1] if splits is None else [splits.shape[0] - 1]
    return values.new_empty((*rows, *values.shape[1:]))


@register_fake("spatial_hash::_gather_sum_transposed")
def _gather_sum_transposed(
    values: Tensor, index: Tensor, weights: Tensor | None, splits: Tensor | None, size: int
) -> Tensor:
    return values.new_empty((size, *values.shape[index.dim() - 1 if splits is None else 1 :]))


@register_fake("spatial_hash::_pair_dots")
def _pair_dots(values: Tensor, index: Tensor, row_values: Tensor, splits: Tensor | None) -> Tensor:
    return values.new_empty(index.shape)


@register_fake("spatial_hash::_group_indices")
def _group_indices(index: Tensor, size: int, k: int) -> Tensor:
    return index.new_empty(size, k, dtype=torch.int32)


@register_fake("spatial_hash::_edge_index")
def _edge_index(index: Tensor, splits: Tensor) -> Tensor:
    return index.new_empty(2, index.shape[0], dtype=torch.int64)


@register_fake("spatial_hash::_edge_index_padded")
def _edge_index_padded(index: Tensor, rows: Tensor | None) -> Tensor:
    return index.new_empty(2, torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)
