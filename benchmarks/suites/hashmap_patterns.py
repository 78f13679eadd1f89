"""Awkward keys and maps, each beside the same operation on random int32 x 3 keys."""

import torch

from ..harness import Row, median_ms
from ..map_inputs import OurMap, random_keys, time_operation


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
    for operation, held in [("insert", keys[:0]), ("find", keys), ("erase", keys)]:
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
        huge, small = time_small_round(keys, size), time_small_round(keys, 9000)
        yield Row("insert and erase 1,000 keys", size, huge, "a map of 10,000", small)
