"""Growth under `torch.jit.trace`, which records no branch but those of a scripted function."""

import functools
from typing import Any

import torch
from torch import Tensor

from .rows import padded, padded_gradient, resize_leaf


def record_growth(
    table: Tensor, key_buffer: Tensor, row_tensors: list[Tensor], keys: Tensor, most: int
) -> None:
    """Puts in the trace what makes room for `keys`."""
    _scripted()(table, key_buffer, row_tensors, keys, most)


@functools.cache
def _scripted() -> Any:
    return torch.jit.script(_make_room)


def _make_room(
    table: Tensor, key_buffer: Tensor, row_tensors: list[Tensor], keys: Tensor, most: int
) -> Tensor:
    """In place, since a trace cannot set its module's attributes."""
    rows, _ = torch.ops.spatial_hash.hashmap_find(table, key_buffer, keys)
    needed = int(torch.ops.spatial_hash._hashmap_rows_needed(table, key_buffer, keys, rows))
    if needed > key_buffer.size(0):
        capacity = max(needed, min(2 * key_buffer.size(0), most))
        new_table, new_keys = torch.ops.spatial_hash.hashmap_reserve(table, key_buffer, capacity)
        tensors = [padded(tensor, capacity) for tensor in row_tensors]
        gradients = [padded_gradient(tensor, capacity) for tensor in row_tensors]
        # Nothing has changed so far, and nothing below can run out of memory.
        for i, tensor in enumerate(row_tensors):
            resize_leaf(tensor, tensors[i], gradients[i])
        torch.ops.aten.set_(table, new_table)
        torch.ops.aten.set_(key_buffer, new_keys)
    return rows
