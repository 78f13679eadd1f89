"""Containers and grids in torch's tools for averaging, saving, deferred init and tracing."""

import copy
import io

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as checkpoint
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from containers.helpers import (
    contents,
    keys_of,
    through_jit_save,
    two_value_map,
    used_map,
    values_of,
)
from containers.test_compilers import Tracker, assert_same_steps, batches
from spatial_hash import HashEmbedding, HashGrid, HashMap, HashSet
from support import assert_same, needs_torchscript

pytestmark = [
    pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]


def built_grid(device, batch=True, dtype=torch.float32):
    grid = HashGrid()
    items = torch.arange(30, device=device) % 2 if batch else None
    grid.build(torch.rand(30, 3, device=device, dtype=dtype), 0.4, items)
    return grid


def assert_same_grid(grid, expected):
    assert_same(*(each.search(0.4, sort="index") for each in (grid, expected)))


# AveragedModel.


@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("decay", [None, 0.75])
@pytest.mark.parametrize("capacity", [2, 100])
def test_an_average_follows_each_key(device, use_buffers, decay, capacity):
    model = torch.nn.Sequential(HashEmbedding(2, 3, capacity=capacity, device=device))
    rule = {} if decay is None else {"multi_avg_fn": get_ema_multi_avg_fn(decay)}
    averaged, expected = AveragedModel(model, device, use_buffers=use_buffers, **rule), {}
    for step in range(5):
        # New keys take the rows of evicted ones.
        model[0].erase(keys_of(range(3 * step), device))
        numbers = range(3 * step, 9 * step + 5)
        model(keys := keys_of(numbers, device))
        vectors = torch.randn(len(keys), 2, device=device)
        model[0].weight.data[model[0].find(keys)[0]] = vectors
        averaged = copy.deepcopy(averaged)
        averaged.update_parameters(model)

        share = 1 / (step + 1) if decay is None or step == 0 else 1 - decay
        pairs = zip(numbers, vectors, strict=True)
        expected = {n: (1 - share) * expected.get(n, 0) + share * vector for n, vector in pairs}
        assert contents(averaged.module[0]) == contents(model[0])
        torch.testing.assert_close(averaged.eval()(keys), torch.stack(list(expected.values())))


@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_average_mixes_only_the_floats_of_a_map(device, use_buffers):
    model = torch.nn.ModuleList([two_value_map(1, device), HashGrid(), torch.nn.Linear(1, 1)])
    averaged = AveragedModel(model.to(device), device, use_buffers=use_buffers)
    for count, value in [(1, 10), (3, 20)]:
        keys = keys_of(range(count), device)
        model[0].assign(keys, [torch.full_like(each, value) for each in values_of(keys)])
        model[1].build(torch.rand(30, 3, device=device), 0.4)
        averaged.update_parameters(model)
    floats, integers = averaged.module[0].lookup(keys)
    assert floats[:, 0].tolist() == [15 if use_buffers else 20, 20, 20]
    assert integers.tolist() == [20, 20, 20]
    assert_same_grid(averaged.module[1], model[1])


@needs_torchscript
def test_the_keys_of_a_scripted_container_are_not_averaged():
    scripted = torch.jit.script(HashEmbedding(2, 3))
    with pytest.raises(RuntimeError, match="before scripting"):
        AveragedModel(scripted, use_buffers=True).update_parameters(scripted)


def test_a_data_parallel_replica_adds_no_keys(device):
    embedding = HashEmbedding(2, 3, device=device)
    embedding(keys_of([1, 2], device))
    if device == "cuda":
        (replica,) = torch.nn.parallel.replicate(embedding, [0])
    else:
        replica = embedding._replicate_for_data_parallel()
        replica.weight = embedding.weight * 1
    replica(keys_of([2], device)).sum().backward()
    assert embedding.weight.grad[:2].tolist() == [[0, 0], [1, 1]]
    with pytest.raises(RuntimeError, match="cannot add keys under DataParallel"):
        replica(keys_of([2, 3], device))


# Files.


def one_of_each(device):
    embedding = HashEmbedding(3, 3, capacity=7, device=device)
    embedding(keys_of(range(5), device))
    embedding.weight.data[:5].normal_()
    wide = HashSet(5, torch.int64, 3, device, backend="slab")
    wide.insert(keys_of([4, 9], device))
    return torch.nn.ModuleList([used_map(device), wide, embedding, built_grid(device)])


def assert_same_modules(loaded, original):
    assert [contents(each) for each in loaded[:3]] == [contents(each) for each in original[:3]]
    assert torch.equal(loaded[2].weight, original[2].weight)
    assert_same_grid(loaded[3], original[3])


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_goes_through_safetensors(device, tmp_path, assign):
    original, offsets = one_of_each(device), set()
    for padding in range(4):
        path = tmp_path / f"{padding}.safetensors"
        state = {"0.a": torch.zeros(padding + 1, dtype=torch.int32), **original.state_dict()}
        safetensors.torch.save_file(state, path)
        state = safetensors.torch.load_file(path)
        del state["0.a"]
        offsets.add(state["0.key_index.table"].data_ptr() % 8)
        loaded = one_of_each(device)
        loaded[0].clear()
        loaded.load_state_dict(state, assign=assign)
        assert_same_modules(loaded.to(device), original)
    assert offsets == {0, 4}


def through_legacy_format(thing):
    file = io.BytesIO()
    torch.save(thing, file, _use_new_zipfile_serialization=False)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_a_large_set_goes_through_the_legacy_format(device):
    keys = torch.arange(1_000_000, device=device)
    original = HashSet(len(keys), torch.int64, 1, device)
    original.insert(keys)
    loaded = through_legacy_format(original)
    assert torch.equal(loaded.find(keys)[0], keys.int()) and type(loaded) is HashSet


def test_every_module_goes_through_the_legacy_format(device):
    original = one_of_each(device)
    optimizer = torch.optim.Adam(original.parameters())
    loaded, optimizer = through_legacy_format((original, optimizer))
    assert_same_modules(through_legacy_format(loaded), original)
    loaded[2](keys := keys_of(range(50, 90), device)).sum().backward()
    optimizer.step()
    assert (loaded[2](keys) < 0).all()


def test_a_damaged_legacy_file_is_refused_at_every_use():
    damaged = used_map()
    damaged.key_tensor()[3] = damaged.key_tensor()[4]
    loaded = through_legacy_format(damaged)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="hold the same key"):
            loaded.size()


def test_a_distributed_checkpoint_restores_every_module(device, tmp_path):
    original, loaded = one_of_each(device), one_of_each(device)
    # A user's own entries may have a grid's names.
    own = {"points": torch.ones(2), "cell_width": 0.5}
    checkpoint.save({"model": original, **own}, checkpoint_id=tmp_path)
    loaded[0].clear()
    checkpoint.load({"model": loaded, **own}, checkpoint_id=tmp_path)
    assert_same_modules(loaded, original)


@pytest.mark.parametrize(
    ("make_saved", "make_target", "message"),
    [
        (built_grid, lambda d: built_grid(d, batch=False), "m.batch, which would be dropped"),
        (lambda d: built_grid(d, dtype=torch.float64), built_grid, "would be cast"),
        (used_map, lambda d: HashMap(50, torch.int32, 3, torch.float32, 2, d), "1.rows, which"),
        (used_map, lambda d: HashSet(50, torch.int32, 3, d), "0.rows, which"),
        (*(lambda d, t=t: HashSet(9, t, 5, d) for t in (torch.int64, torch.int32)), "be cast"),
    ],
    ids=["batch", "points", "second buffer", "values", "keys"],
)
def test_a_distributed_checkpoint_loses_nothing(device, tmp_path, make_saved, make_target, message):
    checkpoint.save({"m": make_saved(device)}, checkpoint_id=tmp_path)
    with pytest.raises(checkpoint.CheckpointException, match=message):
        checkpoint.load({"m": make_target(device)}, checkpoint_id=tmp_path)


# Deferred initialisation.


@pytest.fixture
def garbage():
    """Makes torch fill the memory of `empty` with NaN or the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("at_once", [True, False])
def test_modules_from_the_meta_device_start_empty(device, backend, garbage, at_once):
    def make(device):
        embedding = HashEmbedding(2, 3, capacity=9, device=device, backend=backend)
        made = torch.nn.ModuleList([two_value_map(9, device, backend=backend), embedding])
        made[0].value_tensor().requires_grad_()
        return made

    model, expected, grid = make("meta"), make(device), HashGrid().to("meta")
    for module in [model] if at_once else model.modules():
        module.to_empty(device=device, recurse=at_once)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert model[0].value_tensor().requires_grad
    keys = keys_of(range(20), device)
    assert model[0].insert(keys, values_of(keys))[0].tolist() == list(range(20))
    assert not model[1](keys).any()
    assert grid.to_empty(device=device).state_dict()["points"].shape == (0, 3)


# torch.jit.trace.


@needs_torchscript
def test_a_traced_model_still_grows(device, backend):
    model, reference = (Tracker(2, device, backend=backend) for _ in range(2))
    example = keys_of([1, 2, 2], device)
    traced = torch.jit.trace(model, example, check_trace=False)
    reference(example)
    assert_same_steps(traced, reference, batches(device, 6))
    assert contents(model.several) == contents(reference.several)
    loaded = through_jit_save(traced)
    assert_same_steps(model, copy.deepcopy(reference), [keys_of(range(500, 700), device)])
    assert_same_steps(loaded, reference, [keys_of(range(900, 2000), device), *batches(device)])


@needs_torchscript
@pytest.mark.parametrize("sparse", [False, True])
def test_a_traced_embedding_trains_through_growth(device, sparse):
    example, results = keys_of([0], device), []
    for capacity, prepare in [(1, lambda model: torch.jit.trace(model, example)), (50, copy.copy)]:
        model = prepare(HashEmbedding(2, 3, capacity=capacity, sparse=sparse, device=device))
        optimizer = (torch.optim.SparseAdam if sparse else torch.optim.Adam)(model.parameters())
        for count in (1, 5, 50):
            keys = keys_of(range(count), device)
            optimizer.zero_grad()
            (model(keys) - keys[:, :2] - 0.5).square().sum().backward()
            optimizer.step()
        results.append(model(keys))
    assert results[1].all()
    torch.testing.assert_close(*results)


@needs_torchscript
def test_a_trace_refuses_to_forget_a_reserve():
    growing = HashSet(1, torch.int32, 3)
    with pytest.raises(RuntimeError, match="cannot record reserve"):
        torch.jit.trace(lambda keys: growing.reserve(9) or keys, keys_of([1]))
