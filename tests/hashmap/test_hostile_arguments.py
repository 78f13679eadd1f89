"""Every operator, with arguments that are well typed and no more: a call is right or it raises."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from map_model import KEY_DTYPES, CheckedMap, as_tuples, new_map, ops

CAPACITY = 24
STATE = ["table", "key_buffer"]
WRITTEN = [*STATE, "value_buffer"]
OPERATORS = {
    "insert": [*STATE, "keys", "value_buffer", "values"],
    "find": [*STATE, "keys"],
    "find_neighbors": [*STATE, "keys", "offsets"],
    "erase": [*STATE, "keys"],
    "store": ["value_buffer", "indices", "mask", "values"],
    "reserve": [*STATE, "capacity"],
    **dict.fromkeys(["clear", "size", "refusals", "active_indices", "active_mask", "check"], STATE),
    **dict.fromkeys(["bucket_sizes", "slabs_per_superblock"], STATE),
}


def unaligned(tensor):
    data = tensor.flatten().view(torch.uint8)
    storage = torch.cat([data[:1], data]).untyped_storage()[1:]
    return tensor.new_empty(0).set_(storage, 0, tensor.shape)


def shrunk(tensor):
    tensor = tensor.clone()
    tensor.untyped_storage().resize_(0)
    return tensor


def view_of(other, like):
    """The first bytes of `other`, in the shape and dtype of `like` as far as they reach."""
    data = other.flatten().view(torch.uint8)
    row_bytes = like.nbytes // len(like)
    rows = min(len(like), len(data) // row_bytes)
    return data[: rows * row_bytes].view(like.dtype).view(rows, *like.shape[1:])


# The same values in another form. An argument that is only read must be taken so.
LAYOUTS = {
    "strided": lambda t: t.repeat_interleave(2, dim=0)[::2],
    "transposed": lambda t: t.t().contiguous().t(),
    "offset": lambda t: torch.cat([t.flatten()[:1], t.flatten()])[1:].view(t.shape),
    "unaligned": unaligned,
    "negated lazily": lambda t: t if t.dtype == torch.bool else (-t)._neg_view(),
}
# Other values, which the model reads from a copy.
CHANGES = {
    "expanded": lambda t: t[:1].expand_as(t),
    "overlapping": lambda t: t.as_strided(t.shape, [1] * t.dim()),
    "empty": lambda t: t[:0],
    "one row short": lambda t: t[:-1],
}
# No call may take these.
REFUSED = {
    "huge": lambda t: t[:1].expand(2**40, *t.shape[1:]),
    "huge and empty": lambda t: t.new_empty(2**40, 0),
    "scalar": lambda t: t.flatten()[0],
    "five axes": lambda t: t[None, None, None, None],
    "sparse": lambda t: t.to_sparse(),
    "meta": lambda t: t.to("meta"),
    "shrunk storage": shrunk,
}
ALIASES = [f"alias of {name}" for name in WRITTEN]


def kinds_for(name, operator, device):
    kinds = [*LAYOUTS, *REFUSED] + ["other device"] * (device == "cuda")
    if name == "key_buffer":
        return [*kinds, "expanded", "empty"]
    if name == "table":
        return [*kinds, *CHANGES]
    return [*kinds, *CHANGES, *(ALIASES[2:] if operator == "store" else ALIASES)]


def disguise(kind, tensor, arguments):
    if kind in ALIASES:
        return view_of(arguments[kind.removeprefix("alias of ")], tensor)
    return {**LAYOUTS, **CHANGES, **REFUSED, "other device": torch.Tensor.cpu}[kind](tensor)


def store(buffer, indices, mask, values):
    for row, wanted, value in zip(indices, mask, values, strict=True):
        if wanted and 0 <= row < len(buffer):
            buffer[row] = value


def expected_results(operator, model, given):
    """Takes the call on the model and on `given`, the copies of its arguments."""
    rows = model.rows
    keys = as_tuples(given["keys"]) if "keys" in given else []
    firsts = [key not in keys[:position] for position, key in enumerate(keys)]
    match operator:
        case "insert":
            fits = len(rows.keys() | keys) <= CAPACITY
            model.refusals += not fits
            new = [
                fits and first and key not in rows for key, first in zip(keys, firsts, strict=True)
            ]
            for key in dict.fromkeys(key for key in keys if fits and key not in rows):
                rows[key] = model.freed.pop() if model.freed else len(rows)
            indices = [rows.get(key, -1) for key in keys]
            store(given["value_buffer"], indices, new, given["values"])
            return [indices, new]
        case "find":
            return [[rows.get(key, -1) for key in keys], [key in rows for key in keys]]
        case "find_neighbors":
            steps = as_tuples(given["offsets"])
            sums = [[tuple(map(sum, zip(key, s, strict=True))) for s in steps] for key in keys]
            return [[[rows.get(key, -1) for key in row] for row in sums]]
        case "erase":
            erased = [first and key in rows for key, first in zip(keys, firsts, strict=True)]
            model.freed += [rows.pop(key) for key in keys if key in rows]
            return [erased]
        case "store":
            store(given["value_buffer"], *(given[name] for name in ["indices", "mask", "values"]))
        case "clear":
            model.rows, model.freed, model.refusals = {}, [], 0
        case "size" | "check":
            return [len(rows)]
        case "refusals":
            return [model.refusals]
        case "active_indices":
            return [sorted(rows.values())]
        case "active_mask":
            return [[row in rows.values() for row in range(model.capacity)]]
    return []


def clean_arguments(model, dtype, key_dim, device):
    def keys(count):
        return torch.randint(-2, 3, (count, key_dim), dtype=dtype, device=device)

    model.insert(keys(16))
    model.erase(model.state[1][:3].clone())
    return {
        **dict(zip(STATE, model.state, strict=True)),
        "keys": torch.cat([keys(9), model.state[1][2:5]]),
        "offsets": keys(4),
        "value_buffer": torch.randint(99, (CAPACITY, 2), device=device),
        "values": torch.randint(99, (12, 2), device=device),
        "indices": (torch.randperm(CAPACITY + 8, device=device)[:12] - 4).int(),
        "mask": torch.rand(12, device=device) < 0.8,
        "capacity": 40,
    }


@pytest.mark.parametrize("operator", OPERATORS)
@settings(max_examples=100)
@given(data=st.data(), dtype=st.sampled_from(KEY_DTYPES), key_dim=st.integers(1, 6))
def test_a_call_is_right_or_raises(device, backend, operator, data, dtype, key_dim):
    torch.manual_seed(data.draw(st.integers(0, 99)))
    model = CheckedMap(CAPACITY, device, backend, key_dim, dtype)
    clean = clean_arguments(model, dtype, key_dim, device)
    arguments = {name: clean[name] for name in OPERATORS[operator]}
    tensors = [name for name in arguments if name != "capacity"]
    names = data.draw(st.lists(st.sampled_from(tensors), min_size=1, max_size=2, unique=True))
    kinds = {name: data.draw(st.sampled_from(kinds_for(name, operator, device))) for name in names}
    arguments |= {name: disguise(kind, clean[name], clean) for name, kind in kinds.items()}

    refused = [name for name in names if kinds[name] in [*REFUSED, "other device"]]
    before = {name: arguments[name].cpu().clone() for name in tensors if name not in refused}
    try:
        results = getattr(ops, f"hashmap_{operator}")(**arguments)
    except RuntimeError as error:
        assert "internal error" not in str(error)
        assert not all(kinds[name] in LAYOUTS and name not in WRITTEN for name in names)
        assert all(torch.equal(arguments[name].cpu(), before[name]) for name in before)
        model.check()
        return
    if len(refused) == len(tensors) and set(kinds.values()) in [{"meta"}, {"other device"}]:
        return  # Nothing is left to disagree with.
    assert not refused

    model.state = tuple(arguments.get(name, clean[name]) for name in STATE)
    expected = expected_results(operator, model, before)
    if operator == "reserve":
        model.state, model.capacity = results, arguments["capacity"]
    elif operator == "bucket_sizes":
        assert results.sum() == len(model.rows)
    elif operator == "slabs_per_superblock":
        assert results.tolist() == [0]  # So few keys fit in the head slabs.
    else:
        results = [results] if isinstance(results, torch.Tensor) else results or []
        assert [result.tolist() for result in results] == expected
    if "value_buffer" in arguments and not repeats_a_row(operator, before):
        assert torch.equal(arguments["value_buffer"].cpu(), before["value_buffer"])
    model.check()


def repeats_a_row(operator, given):
    """Which of two values a row then keeps is not defined."""
    return operator == "store" and len(given["indices"].unique()) < len(given["indices"])


EXTREMES = [-(2**63), -(2**32), -1, 10**9 + 1, 2**31, 2**32, 2**32 + 3, 2**61, 2**63 - 1]


@pytest.mark.parametrize("size", EXTREMES)
def test_extreme_sizes_are_refused(device, backend, size):
    # Torch itself refuses the most negative SymInts, which it cannot represent.
    with pytest.raises(RuntimeError, match=r"capacity must be|SymInt"):
        new_map(size, device, backend)
    with pytest.raises(RuntimeError, match=r"capacity must be|SymInt"):
        ops.hashmap_reserve(*new_map(4, device, backend), size)
    with pytest.raises(RuntimeError, match="key_dim must be"):
        new_map(4, device, backend, key_dim=size)


@pytest.mark.parametrize("dtype", KEY_DTYPES, ids=str)
def test_extreme_offsets_do_not_wrap(device, backend, dtype):
    limits = torch.iinfo(dtype)
    keys = [limits.min, limits.min + 1, -1, 0, 1, limits.max]
    offsets = [*EXTREMES, 0, 1, limits.min, limits.max, 2**16]
    state = new_map(8, device, backend, 1, dtype)
    ops.hashmap_insert(*state, key_tensor := torch.tensor(keys, dtype=dtype, device=device))
    rows = ops.hashmap_find_neighbors(*state, key_tensor, torch.tensor(offsets, device=device))
    row_of = {key: row for row, key in enumerate(keys)}
    assert rows.tolist() == [[row_of.get(key + step, -1) for step in offsets] for key in keys]


def test_values_are_stored_bit_for_bit(device):
    values = torch.tensor([math.nan, -0.0, math.inf, 1e-45], device=device, requires_grad=True)
    buffer, keys = torch.zeros(4, device=device), torch.arange(4, device=device).int()
    ops.hashmap_insert(*new_map(4, device, key_dim=1), keys, buffer, values)
    assert torch.equal(buffer.view(torch.int32), values.detach().view(torch.int32))


def test_conjugated_values_are_resolved_and_a_conjugated_buffer_is_refused(device):
    state, keys = new_map(2, device, key_dim=1), torch.arange(2, device=device).int()
    values = torch.tensor([1j, 2 - 3j], device=device)
    buffer = torch.zeros_like(values)
    with pytest.raises(RuntimeError, match="value_buffer is written in place"):
        ops.hashmap_insert(*state, keys, buffer.conj(), values)
    ops.hashmap_insert(*state, keys, buffer, values.conj())
    assert buffer.tolist() == [-1j, 2 + 3j]
