"""State dicts, copies and moves."""

import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch

from containers.helpers import (
    contents,
    keys_of,
    through_torch_save,
    two_value_map,
    used_map,
    values_of,
)
from spatial_hash import HashEmbedding, HashMap, HashSet

TABLE, KEYS, VERSION = "key_index.table", "key_index.key_buffer", "key_index.format_version"
# The header's words, which every release keeps in place.
HIGH_WATER, FREE_COUNT, HEADER_WORDS = 0, 1, 32


def model_with(container):
    return torch.nn.ModuleDict({"layer": torch.nn.Linear(2, 2), "map": container})


@pytest.mark.parametrize("capacity", [0, 50, 300])
def test_a_restored_model_goes_on_as_the_original(device, backend, capacity):
    original = model_with(used_map(device, backend=backend))
    restored = model_with(two_value_map(capacity, device, backend=backend))
    restored.map.activate(keys_of([1000], device))
    restored.load_state_dict(through_torch_save(original.state_dict()))
    for each in (restored, original):
        keys = keys_of(range(35, 90), device)
        each.map.insert(keys, values_of(keys))
    assert contents(restored.map) == contents(original.map)


def test_loading_the_same_capacity_keeps_the_tensors(device):
    target = two_value_map(50, device)
    before = [buffer.data_ptr() for buffer in target.buffers()]
    target.load_state_dict(used_map().state_dict())
    assert [buffer.data_ptr() for buffer in target.buffers()] == before
    assert contents(target) == contents(used_map())


@pytest.mark.parametrize("capacity", [4, 50])
def test_a_loaded_map_shares_nothing_with_the_state(capacity):
    source, target = used_map(), two_value_map(capacity)
    target.load_state_dict(source.state_dict())
    target.clear()
    target.activate(keys_of(range(100, 150)))
    assert contents(source) == contents(used_map())


def test_a_model_made_on_the_meta_device_loads_with_assign(device):
    model = model_with(two_value_map(4, "meta"))
    model.load_state_dict(model_with(used_map(device)).state_dict(), assign=True)
    assert {buffer.device.type for buffer in model.buffers()} == {device}
    assert contents(model.map) == contents(used_map())


def test_stored_slots_are_not_trusted(device, backend):
    state = used_map(device, backend=backend).state_dict()
    state[TABLE][HEADER_WORDS + 50 :].random_()
    loaded = two_value_map(1, device, backend=backend)
    loaded.load_state_dict(state)
    assert contents(loaded) == contents(used_map())


@pytest.mark.parametrize("slot_words", [0, 1, 5000])
@pytest.mark.parametrize("route", ["state dict", "pickle"])
def test_a_table_of_another_length_loads(device, backend, slot_words, route):
    """As a release with other slots would have stored it."""
    stored, original = (used_map(device, backend=backend) for _ in range(2))
    heap = stored.key_index.table[: HEADER_WORDS + 50]
    stored.key_index.table = torch.cat([heap, heap.new_empty(slot_words).random_()])
    if route == "pickle":
        loaded = pickle.loads(pickle.dumps(stored))
    else:
        loaded = two_value_map(50, device, backend=backend)
        loaded.load_state_dict(through_torch_save(stored.state_dict()))
    for each in (loaded, original):
        keys = keys_of(range(35, 90), device)
        each.insert(keys, values_of(keys))
    assert contents(loaded) == contents(original)


def huge(state):
    for name, tensor in state.items():
        if tensor.dim():
            state[name] = tensor[:1].expand(10**9, *tensor.shape[1:])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda s: s[VERSION].fill_(2), "format version 2"),
        (lambda s: s[TABLE][HIGH_WATER].fill_(51), "51 rows used"),
        (lambda s: s[TABLE][FREE_COUNT].fill_(-1), "-1 freed"),
        (lambda s: s[TABLE][HEADER_WORDS].fill_(2), "free rows are not distinct"),
        (lambda s: s[KEYS][3].copy_(s[KEYS][4]), "hold the same key"),
        (lambda s: s.update({TABLE: s[TABLE][:81]}), "at least 82 words, got shape"),
        (lambda s: s.update({KEYS: s[KEYS].long()}), "key_buffer must be torch.int32"),
        (lambda s: s.update({KEYS: s[KEYS][:, :2]}), r"must have shape \[capacity, 3\]"),
        (lambda s: s.update({KEYS: s[KEYS][:40]}), r"0.rows must have shape \[40, 2\]"),
        (lambda s: s.update({KEYS: [1]}), "key_buffer must be a dense tensor"),
        (lambda s: s.pop("value_buffers.1.rows"), "value_buffers.1.rows is missing"),
        (lambda s: s.update({"value_buffers.2.rows": s[KEYS]}), "more value buffers"),
        (huge, r"declares shape \[1000000000\], but holds less data"),
    ],
)
def test_damaged_state_is_named_and_changes_nothing(device, backend, damage, message):
    state = used_map(backend=backend).state_dict()
    damage(state)
    target = two_value_map(50, device, backend=backend)
    target.activate(keys_of([7, 8], device))
    before = contents(target)
    with pytest.raises(RuntimeError, match=message):
        target.load_state_dict(through_torch_save(state))
    assert contents(target) == before


def test_a_damaged_pickle_is_refused():
    damaged = used_map()
    damaged.key_tensor()[3] = damaged.key_tensor()[4]
    with pytest.raises(RuntimeError, match="hold the same key"):
        pickle.loads(pickle.dumps(damaged))


def test_missing_and_unexpected_names_follow_strict():
    model = model_with(used_map())
    state = {name: value for name, value in model.state_dict().items() if "layer" in name}
    assert f"map.{TABLE}" in model.load_state_dict(state, strict=False).missing_keys
    extended = {**model.state_dict(), "map.other": torch.ones(1)}
    assert model.load_state_dict(extended, strict=False).unexpected_keys == ["map.other"]
    assert contents(model.map) == contents(used_map())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, HashSet.clone, through_torch_save])
def test_copies_are_independent(device, duplicate):
    original = HashSet(4, torch.int32, 3, device, grow=False)
    original.insert(keys_of([1, 2], device))
    other = duplicate(original)
    other.erase(keys_of([1], device))
    assert (len(original), len(other), other.grow, other.device.type) == (2, 1, False, device)


@pytest.mark.parametrize(
    "cast",
    [
        lambda model: model.half(),
        lambda model: model.double(),
        lambda model: model.type(torch.float16),
        lambda model: model.to(memory_format=torch.channels_last),
    ],
)
def test_casting_the_model_leaves_the_map_alone(cast):
    images = HashMap(4, torch.int32, 3, torch.float32, (2, 2, 2))
    values = torch.rand(2, 2, 2, 2)
    images.insert(keys_of([0]), values[:1])
    cast(model_with(images))
    images.insert(keys_of([1]), values[1:])
    assert torch.equal(images.lookup(keys_of([0, 1])), values)


def test_a_move_keeps_rows_dtypes_and_the_leaf(cuda, backend):
    model = model_with(used_map(backend=backend))
    buffer = model.map.value_tensor().requires_grad_()
    model.map.lookup(keys_of([3]))[0].sum().backward()
    model.to(cuda, torch.float16)
    assert model.map.value_tensor() is buffer
    assert (buffer.is_leaf, buffer.is_cuda, buffer.dtype) == (True, True, torch.float32)
    model.map.lookup(keys_of([3], cuda))[0].sum().backward()
    assert buffer.grad[3].tolist() == [2, 2]
    assert contents(model.map) == contents(model.cpu().map) == contents(used_map())


def test_a_container_built_on_the_meta_device_writes_a_state_that_loads(device):
    keys, original = keys_of([4, 5], device), HashEmbedding(2, 3, capacity=8, device=device)
    original(keys)
    built = HashEmbedding(2, 3, capacity=8, device="meta").to_empty(device=device)
    built.load_state_dict(original.state_dict())
    assert built.state_dict()[VERSION] == 1
    original.load_state_dict(built.state_dict())
    assert original.find(keys)[0].tolist() == [0, 1]


def test_a_map_sent_to_another_process_shares_no_values():
    sender = HashMap(4, torch.int64, 1, torch.float32, ())
    receiver = pickle.loads(ForkingPickler.dumps(sender))
    sender.insert(torch.tensor([1]), torch.tensor([10.0]))
    receiver.insert(torch.tensor([2]), torch.tensor([20.0]))
    assert sender.lookup(torch.tensor([1])).item() == 10
