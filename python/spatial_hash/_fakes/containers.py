"""Fakes of the private operators behind the containers."""

import torch
from torch import Tensor
from torch.library import get_ctx

from .register import register_fake


@register_fake("spatial_hash::_hashmap_gather")
def _gather(value_buffer: Tensor, indices: Tensor, fill: float) -> Tensor:
    return value_buffer.new_empty(indices.shape[0], *value_buffer.shape[1:])


@register_fake("spatial_hash::_hashmap_last_occurrences")
def _last_occurrences(indices: Tensor, capacity: int) -> Tensor:
    return indices.new_empty(indices.shape, dtype=torch.bool)


@register_fake("spatial_hash::_hashmap_rows_needed")
def _rows_needed(table: Tensor, key_buffer: Tensor, keys: Tensor, indices: Tensor) -> Tensor:
    return table.new_empty(())


@register_fake("spatial_hash::_hashmap_restore")
def _restore(table: Tensor, key_buffer: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    return table.new_empty(get_ctx().new_dynamic_size()), torch.empty_like(key_buffer)
