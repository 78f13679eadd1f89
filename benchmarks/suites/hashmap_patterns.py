"""Awkward keys and maps, each beside the same operation on random int32 x 3 keys."""

import torch

from ..harness import Row, median_ms
from ..map_inputs import OurMap, random_keys, time_operation, with_repeats


def patterns(keys):
    index = torch.arange(len(keys), device=keys.device, dtype=torch.int32)
    zero = torch.zeros_like(index)

    def shuffled(*columns):
        return torch.stack(columns, dim=1)[torch.randperm(len(keys), device=keys.device)]

    yield "int32 x 4", torch.cat([index[:, None] % 8, keys], dim=1)
    yield "int64 x 3", keys.long()
    yield "sorted lattice", torch.stack([index >> 16, index >> 8 & 255, index & 255], dim=1)
    yield "shuffled lattice", shuffled(index >> 16, index >> 8 & 255, index & 255)
    yield "multiples of 1,024", keys * 1024
    yield "one key", torch.zeros_like(keys)
    yield "plane", shuffled(zero, index >> 12, index & 4095)
    yield "line", shuffled(zero, zero, index)


def time_all(keys, capacity=None):
    map_ = OurMap(keys, capacity=capacity)
    # Held in another order, or wide keys would be compared as the key buffer streams by.
    shuffled = with_repeats(keys, 1)
    for operation, held in [("insert", keys[:0]), ("find", shuffled), ("erase", shuffled)]:
        yield operation, time_operation(map_, operation, held, keys)[0]


def time_small_round(keys, held_count):
    """Inserting and erasing 1,000 keys, in a map that they would fill."""
    batch, held = keys[:1000], keys[1000 : 1000 + held_count]
    map_ = OurMap(keys, capacity=len(held) + 1000)
    map_.insert(held)
    return median_ms(lambda: (map_.insert(batch), map_.erase(batch)), keys.device.type)


def time_refusal(keys):
    map_ = OurMap(keys, capacity=len(keys) // 100)
    return median_ms(lambda: map_.insert(keys), keys.device.type)


def time_misses_around_churn(size, device):
    """In a full map: after 50 rounds that each replace a tenth of the keys, and before them."""
    absent, *batches = random_keys(7 * size, device).split([size] + [size // 10] * 60)
    map_ = OurMap(absent)
    map_.insert(torch.cat(batches[:10]))
    before = median_ms(lambda: map_.find(absent), device)
    for old, new in zip(batches, batches[10:], strict=False):
        map_.erase(old)
        map_.insert(new)
    return median_ms(lambda: map_.find(absent), device), before


def run(device, sizes):
    for size in sizes or [1_000_000, *[16_000_000] * (device == "cuda")]:
        keys = random_keys(size, device)
        # Every map here ends at its full capacity, the random one included.
        random = dict(time_all(keys))
        for name, pattern in patterns(keys):
            for operation, ours in time_all(pattern):
                yield Row(f"{operation}, {name}", size, ours, "random keys", random[operation])
        for operation, roomy in time_all(keys, 2 * size):
            yield Row(f"{operation}, full map", size, random[operation], "half-full map", roomy)
        yield Row("insert, refused", size, time_refusal(keys), "accepted", random["insert"])
        after, before = time_misses_around_churn(size // 10 * 10, device)
        yield Row("find, misses after churn", size, after, "before it", before)
        huge, small = time_small_round(keys, size), time_small_round(keys, 9000)
        yield Row("insert and erase 1,000 keys", size, huge, "a map of 10,000", small)
