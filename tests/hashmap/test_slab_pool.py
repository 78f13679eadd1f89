"""Long chains, and the slab allocator at its limit."""

import functools

import pytest
import torch

from map_model import CheckedMap, distinct_keys, new_map, ops
from support import threads

CAPACITY = 3100


@functools.cache
def keys_by_bucket():
    """Thousands of keys for each of a small map's first two buckets, picked out of many.

    A key's pair of buckets is its hash scaled to the table, so the first pairs of a large map hold
    the keys that a small map puts in its first pair.
    """
    keys = distinct_keys(1_000_000)
    table, key_buffer = new_map(len(keys), "cpu", "slab")
    ops.hashmap_insert(table, key_buffer, keys)
    pairs = table[32 + len(keys) :][: 280 * 64].view(-1, 2, 32)[:, :, :31]
    return [keys[(entries[entries != 0] & (2**20 - 1)) - 1] for entries in pairs.unbind(dim=1)]


def slabs_in_use(map_):
    used = ops.hashmap_slabs_per_superblock(*map_.state).sum().item()
    sizes = ops.hashmap_bucket_sizes(*map_.state)
    assert used == ((sizes - 1).clamp(min=0) // 31).sum(), "only a chain's last slab has room"
    return used


@pytest.mark.parametrize("thread_count", [1, 7])
def test_the_pool_holds_a_full_map_in_one_bucket(device, thread_count):
    keys = keys_by_bucket()[0]
    map_ = CheckedMap(CAPACITY, device, "slab")
    with threads(thread_count):
        for _ in range(2):
            map_.insert(keys[torch.randperm(3 * CAPACITY) % CAPACITY])
            assert ops.hashmap_bucket_sizes(*map_.state).max() == CAPACITY
            assert slabs_in_use(map_) == CAPACITY // 31 - 1
            map_.check()
            map_.erase(keys[torch.randperm(3 * CAPACITY) % CAPACITY])
            assert slabs_in_use(map_) == 0


def test_a_batch_that_exhausts_the_pool_returns_every_slab(device):
    first, second = keys_by_bucket()
    map_ = CheckedMap(CAPACITY, device, "slab")
    map_.insert(torch.cat([first[:1000], second[:62]]))
    before = slabs_in_use(map_)
    with threads(7):
        map_.insert(torch.cat([second, first]))
    assert map_.refusals == 1
    assert slabs_in_use(map_) == before
    map_.check()


@pytest.mark.parametrize("step", [20, 700])
def test_erase_compacts_long_chains(device, step):
    first, second = keys_by_bucket()
    keys = torch.cat([first[:900], second[:500]])[torch.randperm(1400)]
    map_ = CheckedMap(CAPACITY, device, "slab")
    map_.insert(keys)
    for batch in keys[torch.randperm(1400)].split(step):
        map_.erase(batch)
        slabs_in_use(map_)
        map_.find(keys)
    map_.check()
    assert slabs_in_use(map_) == 0


def test_clear_resets_the_pool(device):
    map_ = CheckedMap(200_000, device, "slab")
    map_.insert(keys_by_bucket()[0])
    assert len(ops.hashmap_slabs_per_superblock(*map_.state)) == 2
    assert slabs_in_use(map_) > 0
    map_.clear()
    assert slabs_in_use(map_) == 0
