"""Growth under `torch.jit.trace`, which records no branch but those of a scripted function."""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from .rows import padded, padded_gradient, resize_leaf


def record_growth(
    table: Tensor,
    key_buffer: Tensor,
    row_tensors: list[Tensor],
    keys: Tensor,
    mask: Tensor | None,
    most: int,
) -> None:
    """Puts in the trace what makes room for `keys`."""
    _scripted(_make_room)(table, key_buffer, row_tensors, keys, mask, most)


def last_occurrences(indices: Tensor, key_buffer: Tensor, mask: Tensor | None) -> Tensor:
    """True where each row of `indices` last occurs. A trace would keep the capacity as it was."""
    if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips only a whole `if`.
        if torch.jit.is_tracing():
            return cast(Tensor, _scripted(last_occurrences)(indices, key_buffer, mask))
    last: Tensor = torch.ops.spatial_hash._hashmap_last_occurrences(
        indices, key_buffer.size(0), mask
    )
    return last


@functools.cache
def _scripted(function: Callable[..., Tensor]) -> Any:
    return torch.jit.script(function)


def _make_room(
    table: Tensor,
    key_buffer: Tensor,
    row_tensors: list[Tensor],
    keys: Tensor,
    mask: Tensor | None,
    most: int,
) -> Tensor:
    """In place, since a trace cannot set its module's attributes."""
    rows: Tensor = torch.ops.spatial_hash.hashmap_find(table, key_buffer, keys)[0]
    needed = int(torch.ops.spatial_hash._hashmap_rows_needed(table, key_buffer, keys, rows, mask))
    if needed > key_buffer.size(0):
        capacity = max(needed, min(2 * key_buffer.size(0), most))
        new_table, new_keys = torch.ops.spatial_hash.hashmap_reserve(table, key_buffer, capacity)
        tensors = [padded(tensor, capacity) for tensor in row_tensors]
        gradients: list[Tensor | None] = []
        for tensor in row_tensors:
            gradients.append(padded_gradient(tensor, capacity))
        # Nothing has changed so far, and nothing below can run out of memory.
        for i, tensor in enumerate(row_tensors):
            resize_leaf(tensor, tensors[i], gradients[i])
        torch.ops.aten.set_(table, new_table)
        torch.ops.aten.set_(key_buffer, new_keys)
    return rows
