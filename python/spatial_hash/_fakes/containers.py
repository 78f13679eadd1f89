"""Fakes of the private operators behind the containers."""

import torch
from torch import Tensor
from torch.library import get_ctx

from .register import register_fake


@register_fake("spatial_hash::_hashmap_gather")
def _gather(value_buffer: Tensor, indices: Tensor, fill: float) -> Tensor:
    return value_buffer.new_empty(indices.shape[0], *value_buffer.shape[1:])


@register_fake("spatial_hash::_hashmap_last_occurrences")
def _last_occurrences(indices: Tensor, capacity: int, mask: Tensor | None = None) -> Tensor:
    return indices.new_empty(indices.shape, dtype=torch.bool)


@register_fake("spatial_hash::_hashmap_rows_needed")
def _rows_needed(
    table: Tensor, key_buffer: Tensor, keys: Tensor, indices: Tensor, mask: Tensor | None = None
) -> Tensor:
    return table.new_empty(())


@register_fake("spatial_hash::_hashmap_restore")
def _restore(table: Tensor, key_buffer: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    return table.new_empty(get_ctx().new_dynamic_size()), torch.empty_like(key_buffer)


@register_fake("spatial_hash::_cell_corners")
def _cell_corners(points: Tensor, key_buffer: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    count, dims = points.shape[0], int(points.shape[1])
    keys = key_buffer.new_empty(count * 2**dims, dims)
    return keys, keys.new_empty(keys.shape[0], dtype=torch.bool), points.new_empty(count, 2**dims)


@register_fake("spatial_hash::_cell_corners_backward")
def _cell_corners_backward(gradient: Tensor, points: Tensor) -> Tensor:
    return points.new_empty(points.shape)
