"""Fakes of the hash map operators. Arguments are checked only when the real operator runs."""

import torch
from torch import Tensor
from torch.library import get_ctx

from .._library import native
from .register import register_fake


def _new_map(like: Tensor, capacity: int, key_dim: int, backend: str) -> tuple[Tensor, Tensor]:
    dtype = str(like.dtype).removeprefix("torch.")
    base, slope = native.table_length_terms(backend, dtype, int(key_dim))
    table = like.new_empty(base + 2 * (slope * capacity // 64), dtype=torch.int32)
    return table, like.new_empty(capacity, key_dim)


def _indices_and_mask(keys: Tensor) -> tuple[Tensor, Tensor]:
    count = keys.shape[0]
    return keys.new_empty(count, dtype=torch.int32), keys.new_empty(count, dtype=torch.bool)


register_fake("spatial_hash::_hashmap_create", _new_map)


@register_fake("spatial_hash::_hashmap_reserve")
def _reserve(
    fresh: Tensor, table: Tensor, key_buffer: Tensor, capacity: int
) -> tuple[Tensor, Tensor]:
    old_capacity, key_dim = key_buffer.shape
    backend = "slab" if table.shape[0] % 2 == 1 else "flat"
    return _new_map(key_buffer, torch.sym_max(capacity, old_capacity), key_dim, backend)


@register_fake("spatial_hash::hashmap_insert")
def _insert(
    table: Tensor,
    key_buffer: Tensor,
    keys: Tensor,
    value_buffer: Tensor | None = None,
    values: Tensor | None = None,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return _indices_and_mask(keys)


@register_fake("spatial_hash::hashmap_find")
def _find(table: Tensor, key_buffer: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    return _indices_and_mask(keys)


@register_fake("spatial_hash::hashmap_find_neighbors")
def _find_neighbors(table: Tensor, key_buffer: Tensor, keys: Tensor, offsets: Tensor) -> Tensor:
    return table.new_empty(keys.shape[0], offsets.shape[0])


@register_fake("spatial_hash::hashmap_erase")
def _erase(table: Tensor, key_buffer: Tensor, keys: Tensor, mask: Tensor | None = None) -> Tensor:
    return table.new_empty(keys.shape[0], dtype=torch.bool)


def _count(table: Tensor, key_buffer: Tensor) -> Tensor:
    return table.new_empty(())


register_fake("spatial_hash::hashmap_size", _count)
register_fake("spatial_hash::hashmap_refusals", _count)
register_fake("spatial_hash::hashmap_check", _count)


@register_fake("spatial_hash::hashmap_active_indices")
def _active_indices(table: Tensor, key_buffer: Tensor) -> Tensor:
    return table.new_empty(get_ctx().new_dynamic_size())


@register_fake("spatial_hash::hashmap_active_mask")
def _active_mask(table: Tensor, key_buffer: Tensor) -> Tensor:
    return table.new_empty(key_buffer.shape[0], dtype=torch.bool)


def _histogram(table: Tensor, key_buffer: Tensor) -> Tensor:
    # The number of bins belongs to the layout, which may change, so a trace does not assume it.
    return table.new_empty(get_ctx().new_dynamic_size(), dtype=torch.int64)


register_fake("spatial_hash::hashmap_bucket_sizes", _histogram)
register_fake("spatial_hash::hashmap_slabs_per_superblock", _histogram)
