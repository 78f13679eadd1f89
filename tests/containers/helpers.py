"""Keys and maps that the container tests share."""

import contextlib
import io
import warnings

import torch

from spatial_hash import HashMap


def keys_of(numbers, device="cpu"):
    """A different int32 3-vector for each number."""
    numbers = torch.as_tensor(list(numbers), dtype=torch.int32)
    return torch.stack([numbers, numbers % 7 - 3, -numbers], dim=1).to(device)


def too_many_wide_rows(device):
    """Scalar keys whose rows of 64 MiB exceed any GPU's memory, or any CPU's address space."""
    return torch.arange(1 << (22 if device == "cpu" else 14), dtype=torch.int32, device=device)


def values_of(keys):
    """Values for `two_value_map`, which tell their key."""
    return [keys[:, :2].float() / 2, keys[:, 0].long() * 3]


def two_value_map(capacity, device="cpu", **options):
    dtypes = [torch.float32, torch.int64]
    return HashMap(capacity, torch.int32, 3, dtypes, [2, ()], device, **options)


def used_map(device="cpu", **options):
    """A map with 30 of the keys 0 to 39, and free rows in no simple order."""
    used = two_value_map(50, device, **options)
    keys = keys_of(range(40), device)
    used.insert(keys, values_of(keys))
    used.erase(keys_of([31, 2, 17, 5, 38, 11, 0, 23, 8, 29], device))
    return used


def contents(container, with_rows=True):
    """A dict from each key to its row and values, having checked that `find` agrees."""
    rows = container.active_buf_indices()
    keys = container.key_tensor()[rows]
    assert torch.equal(container.find(keys)[0], rows)
    buffers = container.value_tensors() if hasattr(container, "value_tensors") else []
    columns = [buffer.detach().cpu()[rows.cpu()].tolist() for buffer in buffers]
    columns = [rows.tolist(), *columns] if with_rows else columns
    flat = keys.reshape(len(keys), -1).tolist() if len(keys) else []
    return {tuple(key): [column[i] for column in columns] for i, key in enumerate(flat)}


def through_torch_save(thing, **options):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True, **options)


def through_jit_save(module, **options):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue()), **options)


@contextlib.contextmanager
def counting_waits():
    """Yields a list that ends up with an item for each time that the host waited for the GPU."""
    waits = []
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            yield waits
    finally:
        torch.cuda.set_sync_debug_mode("default")
    waits.extend(warning for warning in caught if "synchronizing" in str(warning.message))
