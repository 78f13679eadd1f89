"""A map of the operators, and a dict that says what it must do."""

import torch

ops = torch.ops.spatial_hash

KEY_DTYPES = [torch.int16, torch.int32, torch.int64]
# On the CPU, these threads each own a part of the table, and take this batch in several windows.
LONG_BATCH, MANY_THREADS = 2**18, 7


def new_map(capacity, device, backend="flat", key_dim=3, dtype=torch.int32):
    return ops.hashmap_create(capacity, key_dim, dtype, torch.device(device), backend)


def distinct_keys(count, device="cpu", key_dim=3, dtype=torch.int32):
    """Random keys over the dtype's whole range."""
    limits = torch.iinfo(dtype)
    keys = torch.randint(limits.min, limits.max, (count, key_dim), dtype=dtype)
    keys[:, 0] = (torch.randperm(count) * 40503).to(dtype)  # Odd, so no two wrap to one value.
    return keys.to(device)


def lengthened(keys):
    """The keys over and over, to fill a long batch."""
    return keys.repeat(LONG_BATCH // len(keys) + 1, 1)


def as_tuples(keys):
    return [tuple(key) for key in keys.reshape(len(keys), keys.shape[1:].numel()).tolist()]


class CheckedMap:
    """Runs each call on a real map and on a dict, and asserts that they agree."""

    def __init__(self, capacity, device, backend, key_dim=3, dtype=torch.int32):
        self.state = new_map(capacity, device, backend, key_dim, dtype)
        self.capacity = capacity
        self.clear()

    def clear(self):
        ops.hashmap_clear(*self.state)
        self.rows, self.freed, self.refusals = {}, [], 0

    def reserve(self, capacity):
        self.state = ops.hashmap_reserve(*self.state, capacity)
        self.capacity = max(self.capacity, capacity)

    def move(self, device):
        self.state = tuple(tensor.to(device) for tensor in self.state)

    def insert(self, keys):
        indices, inserted = ops.hashmap_insert(*self.state, keys.to(self.state[0].device))
        keys = as_tuples(keys)
        fits = len(self.rows) + len(set(keys) - self.rows.keys()) <= self.capacity
        self.refusals += not fits
        firsts = []
        for key in keys:
            firsts.append(fits and key not in self.rows)
            if firsts[-1]:
                self.rows[key] = self.freed.pop() if self.freed else len(self.rows)
        assert indices.tolist() == [self.rows.get(key, -1) for key in keys]
        assert inserted.tolist() == firsts

    def find(self, keys):
        indices, found = ops.hashmap_find(*self.state, keys.to(self.state[0].device))
        assert indices.tolist() == [self.rows.get(key, -1) for key in as_tuples(keys)]
        assert torch.equal(found, indices >= 0)

    def erase(self, keys):
        erased = ops.hashmap_erase(*self.state, keys.to(self.state[0].device))
        firsts = []
        for key in as_tuples(keys):
            firsts.append(key in self.rows)
            if firsts[-1]:
                self.freed.append(self.rows.pop(key))
        assert erased.tolist() == firsts

    def check(self):
        active = ops.hashmap_active_indices(*self.state)
        keys = self.state[1][active]
        assert active.tolist() == sorted(self.rows.values())
        assert dict(zip(as_tuples(keys), active.tolist(), strict=True)) == self.rows
        assert len(self.state[1]) == self.capacity
        assert ops.hashmap_size(*self.state).item() == len(self.rows)
        assert ops.hashmap_refusals(*self.state).item() == self.refusals
        assert ops.hashmap_bucket_sizes(*self.state).sum().item() == len(self.rows)
        ops.hashmap_check(*self.state)
        self.find(keys)
