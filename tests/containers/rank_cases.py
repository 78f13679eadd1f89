"""What each rank runs for test_distributed.py: rank_cases.py FOLDER BACKEND DEVICE RANKS.

One launch serves every case and group size, since starting ranks takes longer than the cases do.
A rank appends the name of each case that it passed to FOLDER/passed.RANK.
"""

import copy
import multiprocessing
import os
import sys
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed._composable import replicate
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from containers.helpers import contents, keys_of, two_value_map, values_of
from spatial_hash import HashEmbedding, HashGrid, HashMap, ShardedHashMap

TIMEOUT = timedelta(seconds=60)


@dataclass
class Ranks:
    group: dist.ProcessGroup
    rank: int
    count: int
    device: str
    folder: Path

    def batches(self, seed, span=60):
        """Every rank's keys. They overlap and repeat, and now and then a rank has none."""
        generator = torch.Generator().manual_seed(seed)
        lengths = [0 if (seed + rank) % 5 == 0 else 20 + 9 * rank for rank in range(self.count)]
        numbers = torch.randint(span, (sum(lengths),), generator=generator)
        return keys_of(numbers, self.device).split(lengths)

    def own(self, joined, batches):
        return joined.split([len(batch) for batch in batches])[self.rank]

    def new_map(self):
        layout = [torch.float32, torch.int64], [2, ()]
        return ShardedHashMap(2, torch.int32, 3, *layout, self.device, group=self.group)

    def wrap(self, model):
        return DistributedDataParallel(model, process_group=self.group)


def sharded_map_agrees_with_a_single_map(ranks):
    sharded, single = ranks.new_map(), two_value_map(2, ranks.device)
    for step, method in enumerate(["insert", "assign", "accumulate", "erase"] * 4):
        batches = ranks.batches(step, span=30 + 20 * step)
        keys, joined = batches[ranks.rank], torch.cat(batches)
        if method == "erase":
            assert torch.equal(sharded.erase(keys), ranks.own(single.erase(joined), batches))
        else:
            values = [torch.arange(2 * len(joined), device=ranks.device).view(-1, 2) + 0.5]
            values.append(joined[:, 0].long() + step)
            own_values = [ranks.own(value, batches) for value in values]
            indices, inserted = getattr(sharded, method)(keys, own_values)
            assert torch.equal(
                inserted, ranks.own(getattr(single, method)(joined, values)[1], batches)
            )
            assert torch.equal(indices, sharded.find(keys)[0])
            owned = sharded.owner(keys) == ranks.rank
            assert torch.equal(sharded.shard.key_tensor()[indices[owned]], keys[owned])
        queries = ranks.batches(step + 101, span=400)[ranks.rank]
        assert torch.equal(sharded.find(queries)[1], single.find(queries)[1])
        default = -ranks.rank
        torch.testing.assert_close(
            sharded.lookup(queries, default), single.lookup(queries, default)
        )
        assert sharded.size() == single.size()
    assert 0.5 < sharded.shard.size() * ranks.count / single.size() < 1.5


def other_shapes_and_dtypes_travel(ranks):
    for key_shape in [(), (2, 2)]:
        layout = torch.int16, key_shape, torch.bfloat16, 1
        sharded = ShardedHashMap(0, *layout, group=ranks.group).to(ranks.device).double()
        numbers = torch.arange(9, device=ranks.device)
        keys = numbers.to(torch.int8).view(9, *[1] * len(key_shape)).expand(9, *key_shape)
        assert sharded.lookup(keys[:0]).shape == (0, 1)
        assert sharded.insert(keys, (numbers + ranks.rank).bfloat16())[1].all() == (ranks.rank == 0)
        assert torch.equal(sharded.lookup(keys), numbers[:, None].bfloat16())


def a_copy_has_its_own_shard_and_the_same_group(ranks):
    original = ranks.new_map()
    keys = ranks.batches(1)[ranks.rank]
    original.insert(keys, values_of(keys))
    size = original.size()
    copied = copy.deepcopy(torch.nn.Sequential(original))[0]
    assert copied.group is ranks.group
    original.erase(keys)
    assert (original.size(), copied.size()) == (0, size)
    torch.testing.assert_close(copied.lookup(keys), values_of(keys))


def a_sharded_embedding_trains_as_a_single_one(ranks):
    layout = 2, torch.int32, 3, torch.float64, 2, ranks.device
    sharded, single = ShardedHashMap(*layout, group=ranks.group), HashMap(*layout)
    for each, pick in [(sharded, lambda batches: batches[ranks.rank]), (single, torch.cat)]:
        optimizer = torch.optim.Adam([each.value_tensor().requires_grad_()], lr=0.1)
        for step in range(6):
            keys = pick(ranks.batches(step, span=10 + 30 * step))
            each.insert(keys, torch.zeros_like(keys[:, :2], dtype=torch.float64))
            optimizer.zero_grad()
            loss = (each.lookup(keys) - keys[:, 1:]).square().sum()
            (loss + each.lookup(keys * 2).sum()).backward()
            optimizer.step()
    keys = keys_of(range(200), ranks.device)
    assert single.lookup(keys).any()
    torch.testing.assert_close(sharded.lookup(keys), single.lookup(keys))


def bad_input_on_one_rank_raises_on_all(ranks):
    sharded, culprit = ranks.new_map(), ranks.rank == ranks.count - 1
    old, new = keys_of(range(20), ranks.device), keys_of(range(10, 90), ranks.device)
    sharded.insert(old, values_of(old))
    before = contents(sharded.shard)
    faults = [
        (lambda: sharded.insert(new.float(), values_of(new)), "keys must be int32"),
        (lambda: sharded.insert(new, values_of(old)), r"values\[0\] must have shape"),
        (lambda: sharded.accumulate(new, values_of(new), "mean"), "reduce must be"),
        (lambda: sharded.insert(None, None), "keys must be a torch.Tensor, got None"),
    ]
    if ranks.count > 1:
        faults.append((lambda: sharded.erase(old), "every rank must make the same call"))
    for fault, message in faults:
        with pytest.raises(Exception, match=message):
            fault() if culprit else sharded.insert(new, values_of(new))
    with pytest.raises(RuntimeError, match="overflow"):
        sharded.lookup(old, 1e300 if culprit else 0)
    assert (contents(sharded.shard), sharded.size()) == (before, 20)


def assert_holds_the_checkpoint(sharded, device):
    keys = keys_of(range(3000), device)
    assert sharded.size() == 2000
    assert torch.equal(sharded.find(keys)[1], keys[:, 0] % 3 != 0)
    kept = keys[keys[:, 0] % 3 != 0]
    torch.testing.assert_close(sharded.lookup(kept), values_of(kept))


def a_checkpoint_loads_on_any_number_of_ranks(ranks):
    """The largest group runs first, and saves."""
    options = {"checkpoint_id": ranks.folder / "checkpoint", "process_group": ranks.group}
    if ranks.count == dist.get_world_size():
        saved = ranks.new_map()
        keys = keys_of(range(ranks.rank, 3000, ranks.count), ranks.device)
        saved.insert(keys, values_of(keys))
        saved.erase(keys[keys[:, 0] % 3 == 0])
        checkpoint.save({"model": torch.nn.ModuleDict({"map": saved})}, **options)
    model = torch.nn.ModuleDict({"map": ranks.new_map()})
    stale = keys_of([-5], ranks.device)
    model.map.insert(stale, values_of(stale))
    buffer = model.map.value_tensor().requires_grad_()
    checkpoint.load({"model": model}, **options)
    assert_holds_the_checkpoint(model.map, ranks.device)
    assert model.map.value_tensor() is buffer

    other = torch.nn.ModuleDict({"map": ranks.new_map(), "layer": torch.nn.Linear(1, 1)})
    model["layer"] = other.layer
    set_model_state_dict(other, get_model_state_dict(model))
    assert_holds_the_checkpoint(other.map, ranks.device)
    with pytest.raises(RuntimeError, match="must hold keys and values"):
        wrong = ShardedHashMap(2, torch.int32, 3, torch.int8, 1, ranks.device, group=ranks.group)
        wrong.load_state_dict(model.map.state_dict())


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = two_value_map(2)
        self.scale = torch.nn.Parameter(torch.ones(()))

    def forward(self, keys: torch.Tensor):
        self.seen.activate(keys)
        return self.scale * keys.size(0)


def each_replica_keeps_its_own_map(ranks):
    for prepare in [lambda model: model, getattr(torch.jit, "script", copy.deepcopy)]:
        model, alone = Counter().to(ranks.device), Counter().to(ranks.device)
        for each in (model, alone):
            each(keys_of(range(5 * ranks.rank), ranks.device))
        wrapper = ranks.wrap(prepare(model))
        for step in range(4):
            for each in (wrapper, alone):
                each(ranks.batches(step)[ranks.rank]).backward()
        assert contents(wrapper.module.seen) == contents(alone.seen)


def replicas_of_an_embedding_train_as_one_process(ranks):
    # NCCL cannot reduce sparse tensors.
    for sparse in [False, True][: 1 + (dist.get_backend() == "gloo")]:
        replica, alone = (HashEmbedding(2, 3, capacity=1, sparse=sparse) for _ in range(2))
        for each, rank in [(replica, ranks.rank), (alone, 0)]:
            each.to(ranks.device, torch.float64)(keys_of([500 + rank], ranks.device))
            each.reserve(200 + rank)
        wrapper = ranks.wrap(torch.nn.Sequential(replica))
        for each, model in [(replica, wrapper), (alone, alone)]:
            optimizer = (torch.optim.SparseAdam if sparse else torch.optim.Adam)(each.parameters())
            for step in range(6):
                batches = ranks.batches(step, span=30 * step + 9)
                keys = batches[ranks.rank] if each is replica else torch.cat(batches)
                optimizer.zero_grad()
                loss = (model(keys) - keys[:, 1:]).square().sum()
                (loss if each is replica else loss / ranks.count).backward()
                optimizer.step()
                each.erase(keys[keys[:, 0] % 4 == 0])
        assert contents(replica) == contents(alone)
        torch.testing.assert_close(replica.weight, alone.weight)


class Field(HashEmbedding):
    forward = HashEmbedding.interpolate


def replicas_of_a_feature_grid_train_as_one_process(ranks):
    replica, alone = (Field(2, 3, capacity=999, init_std=1, device=ranks.device) for _ in range(2))
    batches = [batch / 3 for batch in ranks.batches(1)]
    batches[0][0] = torch.nan
    wrapper = ranks.wrap(replica)
    wrapper(batches[ranks.rank]).square().sum().backward()
    (alone(torch.cat(batches)).square().sum() / ranks.count).backward()
    assert contents(replica) == contents(alone)
    torch.testing.assert_close(replica.weight.grad, alone.weight.grad)


def a_replicated_embedding_cannot_grow(ranks):
    embedding, last = HashEmbedding(2, 3, capacity=10, device=ranks.device), ranks.count - 1
    wrapper = ranks.wrap(embedding)
    keys = keys_of(range(11 if ranks.rank == last else 1), ranks.device)
    for call in [lambda: wrapper(keys), lambda: embedding.reserve(11)]:
        with pytest.raises(RuntimeError, match="fixed at 10"):
            call()
    with pytest.raises(RuntimeError, match="keys must have shape"):
        wrapper(keys[:, :2] if ranks.rank == last else keys)
    assert embedding.size() == 0

    small = HashEmbedding(2, 3, capacity=3, device=ranks.device)
    small(keys_of([7], ranks.device))
    embedding.load_state_dict(small.state_dict())
    wrapper(keys[:1]).sum().backward()
    assert (embedding.size(), embedding.capacity()) == (2, 10)
    free = copy.deepcopy(embedding)
    free(keys_of(range(50 + ranks.rank), ranks.device))
    assert free.size() == 50 + ranks.rank


def replicate_trains_an_embedding_as_one_process(ranks):
    replica, alone = (
        torch.nn.Sequential(HashEmbedding(2, 3, capacity=99)).to(ranks.device) for _ in range(2)
    )
    replicate(replica, process_group=ranks.group)
    for model in (replica, alone):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(1, 4):
            batches = ranks.batches(step)
            keys = batches[ranks.rank] if model is replica else torch.cat(batches)
            optimizer.zero_grad()
            loss = (model(keys) - keys[:, 1:]).square().sum()
            (loss if model is replica else loss / ranks.count).backward()
            optimizer.step()
    assert contents(replica[0]) == contents(alone[0])
    torch.testing.assert_close(replica[0].weight, alone[0].weight)


def sharding_refuses_an_embedding_and_leaves_a_map(ranks):
    mesh = DeviceMesh.from_group(ranks.group, ranks.device)
    older = {"device_id": torch.empty(0, device=ranks.device).device, "process_group": ranks.group}
    for shard in [
        lambda model: fully_shard(model, mesh=mesh),
        lambda model: FullyShardedDataParallel(model, **older),
        lambda model: FullyShardedDataParallel(model, **older, use_orig_params=True),
    ]:
        with pytest.raises(RuntimeError, match="HashEmbedding cannot be sharded"):
            shard(torch.nn.Sequential(HashEmbedding(2, 3, device=ranks.device)))(
                keys_of([ranks.rank], ranks.device)
            )
    counter, alone = (Counter().to(ranks.device) for _ in range(2))
    counter.scale = torch.nn.Parameter(torch.ones(1, device=ranks.device))
    for each in (fully_shard(counter, mesh=mesh), alone):
        each(keys_of(range(5 + 9 * ranks.rank), ranks.device))
    assert contents(counter.seen) == contents(alone.seen)


def a_checkpoint_does_not_mix_the_ranks(ranks):
    table, grid = two_value_map(9, ranks.device), HashGrid()
    embedding = HashEmbedding(2, 3, device=ranks.device)
    keys, own = keys_of([1, 2], ranks.device), keys_of([ranks.rank], ranks.device)
    grid.build(keys.float(), 1.0)

    def save(name, module):
        folder = ranks.folder / f"mixed.{ranks.count}"
        # With a cached plan, ranks do not tell each other of tensors whose shapes stay the same.
        planner = checkpoint.DefaultSavePlanner(enable_plan_caching=True)
        options = {"checkpoint_id": folder, "process_group": ranks.group}
        checkpoint.save({name: module}, planner=planner, **options)
        return options

    for module, part_ways in [
        (table, lambda: table.activate(own)),
        (table, lambda: table.assign(keys, [each + ranks.rank for each in values_of(keys)])),
        (embedding, lambda: embedding(own)),
        (grid, lambda: grid.build(keys.float() + ranks.rank, 1.0)),
    ]:
        table.clear()
        save("same", module)
        part_ways()
        if ranks.count > 1:
            with pytest.raises(checkpoint.CheckpointException, match="'same' differs between"):
                save("same", module)
    table.activate(own)
    loaded, name = two_value_map(9, ranks.device), f"rank{ranks.rank}"
    checkpoint.load({name: loaded}, **save(name, table))
    assert contents(loaded) == contents(table)


def an_average_follows_a_sharded_map(ranks):
    model = torch.nn.ModuleList([ranks.new_map(), torch.nn.Linear(1, 1).to(ranks.device)])
    averaged, keys = AveragedModel(model, use_buffers=True), keys_of(range(20), ranks.device)
    for factor in (1, 3):
        model[0].assign(keys, [factor * each for each in values_of(keys)])
        averaged.update_parameters(model)
    floats, integers = values_of(keys)
    torch.testing.assert_close(averaged.module[0].lookup(keys), [2 * floats, 3 * integers])


def the_wrapper_still_reads_the_list_that_our_hook_extends(ranks):
    """Torch does not promise that the list exists by the time that it takes its module."""
    model = Counter().to(ranks.device)
    model.register_buffer("shared", torch.tensor(ranks.rank, device=ranks.device))
    wrapper = ranks.wrap(model)
    assert set(wrapper.parameters_to_ignore) == set(dict(model.seen.named_buffers("seen")))
    assert [id(buffer) for buffer in wrapper.modules_buffers] == [id(model.shared)]
    assert model.shared == 0


CASES = [
    sharded_map_agrees_with_a_single_map,
    other_shapes_and_dtypes_travel,
    a_copy_has_its_own_shard_and_the_same_group,
    a_sharded_embedding_trains_as_a_single_one,
    bad_input_on_one_rank_raises_on_all,
    a_checkpoint_loads_on_any_number_of_ranks,
    each_replica_keeps_its_own_map,
    replicas_of_an_embedding_train_as_one_process,
    replicas_of_a_feature_grid_train_as_one_process,
    a_replicated_embedding_cannot_grow,
    replicate_trains_an_embedding_as_one_process,
    sharding_refuses_an_embedding_and_leaves_a_map,
    a_checkpoint_does_not_mix_the_ranks,
    an_average_follows_a_sharded_map,
    the_wrapper_still_reads_the_list_that_our_hook_extends,
]


def a_dead_rank_fails_the_others(everyone, survivors):
    sharded = everyone.new_map()
    dist.barrier()
    if everyone.rank == everyone.count - 1:
        os._exit(0)
    start = time.monotonic()
    with pytest.raises(RuntimeError):
        sharded.find(keys_of(range(9), everyone.device))
    assert time.monotonic() - start < TIMEOUT.total_seconds() + 10
    if survivors.rank < survivors.count:
        model = torch.nn.ModuleDict({"map": survivors.new_map()})
        folder = survivors.folder / "checkpoint"
        checkpoint.load({"model": model}, checkpoint_id=folder, process_group=survivors.group)
        assert_holds_the_checkpoint(model.map, survivors.device)


def run_rank(rank, folder, backend, device, count):
    torch.set_num_threads(1)
    dist.init_process_group(backend, f"file://{folder}/store", TIMEOUT, count, rank)
    sizes = [size for size in (4, 2, 1) if size <= count]
    groups = [
        Ranks(dist.new_group(list(range(n)), TIMEOUT), rank, n, device, folder) for n in sizes
    ]
    with (folder / f"passed.{rank}").open("w", buffering=1) as passed:
        for ranks in groups:
            for case in CASES if rank < ranks.count else []:
                case(ranks)
                print(case.__name__, ranks.count, file=passed)
        if count == 4:
            a_dead_rank_fails_the_others(groups[0], groups[1])
            print("a_dead_rank_fails_the_others", count, file=passed)
    dist.destroy_process_group()


if __name__ == "__main__":
    folder, backend, device, count = Path(sys.argv[1]), sys.argv[2], sys.argv[3], int(sys.argv[4])
    context = multiprocessing.get_context("fork")
    processes = [
        context.Process(target=run_rank, args=(rank, folder, backend, device, count))
        for rank in range(count)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))
