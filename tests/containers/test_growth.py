import pytest
import torch

from containers.helpers import (
    contents,
    counting_waits,
    keys_of,
    too_many_wide_rows,
    two_value_map,
    used_map,
    values_of,
)
from spatial_hash import HashEmbedding, HashMap, HashSet
from support import no_waiting


def test_growth_is_amortized_and_gives_the_rows_of_a_large_map(device, backend):
    small = two_value_map(0, device, backend=backend)
    large = two_value_map(5000, device, backend=backend, grow=False)
    capacities = set()
    for step in range(100):
        keys = keys_of(range(40 * step, 40 * step + 50), device)
        for each in (small, large):
            each.insert(keys, values_of(keys))
            each.erase(keys[:5])
        capacities.add(small.capacity())
    assert contents(small) == contents(large)
    assert sorted(capacities) == [50 * 2**doublings for doublings in range(8)]
    assert small.refused_inserts() == 0


def test_capacity_follows_distinct_keys(device, backend):
    few = HashSet(4, torch.int32, 3, device, backend=backend)
    few.insert(keys_of([7], device).expand(10_000_000, 3))
    assert (few.size(), few.capacity()) == (1, 4)
    few.insert(keys_of(range(100), device).repeat(1000, 1))
    assert (few.size(), few.capacity()) == (100, 100)


@pytest.mark.parametrize(("dtype", "width"), [(torch.int16, 1), (torch.int16, 5), (torch.int64, 6)])
def test_new_keys_are_counted_exactly(device, dtype, width):
    keys = torch.randint(-4, 4, (50_000, width), dtype=dtype)
    counted = HashSet(1, dtype, width, device)
    counted.insert(keys[:1].to(device))
    counted.insert(keys.to(device))
    assert counted.capacity() == len(set(map(tuple, keys.tolist())))


def test_reserve_never_shrinks(device, backend):
    used = used_map(device, backend=backend)
    before, buffer = contents(used), used.value_tensor()
    used.reserve(10)
    assert used.value_tensor() is buffer
    used.reserve(77)
    assert (contents(used), used.capacity()) == (before, 77)
    assert not used.value_tensor()[50:].any()
    for capacity in (-1, 10**9 + 1):
        with pytest.raises(RuntimeError, match="capacity must"):
            used.reserve(capacity)


@pytest.mark.caching_allocator
def test_running_out_of_memory_leaves_the_map_whole(device, backend):
    wide = HashMap(1, torch.int32, 1, torch.uint8, 1 << 26, device, backend=backend)
    keys = too_many_wide_rows(device)
    wide.activate(keys[5:6])
    wide.value_tensor()[0, -1] = 9
    for grow in (lambda: wide.activate(keys), lambda: wide.reserve(len(keys))):
        with pytest.raises(RuntimeError, match="memory") as caught:
            grow()
        assert device == "cpu" or caught.type is torch.OutOfMemoryError
        assert (wide.size(), wide.capacity(), wide.refused_inserts()) == (1, 1, 0)
    assert wide.activate(keys[4:6])[0].tolist() == [1, 0]
    assert wide.lookup(keys[4:6])[:, -1].tolist() == [0, 9]


def test_a_write_that_bypasses_the_container_does_not_cause_a_refusal(device):
    tracked = HashSet(10, torch.int32, 3, device)
    index = tracked.key_index
    torch.ops.spatial_hash.hashmap_insert(index.table, index.key_buffer, keys_of(range(9), device))
    assert tracked.insert(keys_of([20, 21], device))[0].tolist() == [9, 10]


def test_an_embedding_made_in_inference_mode_grows(device):
    with torch.inference_mode():
        embedding = HashEmbedding(2, 3, capacity=1, device=device)
        assert not embedding(keys_of(range(5), device)).any()
    assert len(embedding) == 5


def test_growth_in_inference_mode_leaves_the_map_writable(device):
    grown = HashSet(1, torch.int32, 3, device)
    with torch.inference_mode():
        grown.insert(keys_of(range(5), device))
        made_inside = HashSet(1, torch.int32, 3, device)
        assert made_inside.insert(keys_of(range(5), device))[1].all()
    assert grown.erase(keys_of([3], device)).all()


def test_a_trained_buffer_keeps_its_gradient_and_optimizer(device):
    def train(capacity):
        learned = HashMap(capacity, torch.int32, 3, torch.float32, 2, device)
        buffer = learned.value_tensor().requires_grad_()
        optimizer = torch.optim.Adam([buffer], lr=0.1)
        for step in range(1, 5):
            loss = 0
            for keys in keys_of(range(6**step), device).chunk(2):
                learned.activate(keys)
                loss = loss + (learned.lookup(keys) - 1).square().sum()
            loss.backward()
            optimizer.step()
        assert learned.value_tensor() is buffer
        assert buffer.is_leaf
        return buffer[: 6**4]

    torch.testing.assert_close(train(1), train(6**4))


def test_the_size_is_read_only_when_a_batch_might_not_fit():
    growing, keys = HashSet(100, torch.int32, 3), keys_of(range(50))

    def reads(*calls):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            for call in calls:
                call(keys)
        return sum(event.name == "aten::item" for event in profile.events())

    assert reads(growing.insert, growing.erase, growing.insert) == 0
    assert reads(growing.insert, growing.insert) == 1
    growing.clear()
    growing.reserve(150)
    assert reads(growing.insert, growing.insert, growing.insert) == 0
    assert len(growing) == 50
    assert reads(growing.insert, growing.insert) == 0


def test_the_host_waits_only_when_a_batch_might_not_fit(cuda, backend):
    growing = two_value_map(100, cuda, backend=backend)
    keys = keys_of(range(400), cuda)
    first, other = keys[:50], keys[100:]
    with no_waiting():
        growing.insert(first, values_of(first))
        growing.erase(first[:10])
        growing.assign(first, values_of(first))
        growing.lookup(first, 3)
        growing.find_neighbors(first, first)
        growing.clone()
    with counting_waits() as waits:
        growing.activate(first)
        growing.activate(first)
    assert (len(waits), growing.capacity()) == (1, 100)
    with counting_waits() as waits:
        growing.activate(other)
    assert (len(waits), growing.capacity()) == (1, 350)
    with no_waiting():
        growing.clear()
        growing.reserve(400)
        growing.activate(keys)


def test_a_fixed_map_never_waits(cuda, backend):
    fixed = two_value_map(10, cuda, backend=backend, grow=False)
    keys = keys_of(range(40), cuda)
    with no_waiting():
        indices, _ = fixed.insert(keys, values_of(keys))
    assert (indices == -1).all()


def test_a_trained_map_may_first_grow_inside_a_closure(device):
    def train(capacity):
        map_ = HashMap(capacity, torch.int64, 1, torch.float32, (), device)
        optimizer = torch.optim.Adam([map_.value_tensor().requires_grad_()])
        for count in (2, 5):
            keys = torch.arange(count, device=device)

            def closure(keys=keys):
                optimizer.zero_grad()
                map_.activate(keys)
                map_.lookup(keys).sum().backward()

            optimizer.step(closure)
        return map_.lookup(keys).tolist()

    assert train(2) == train(8)
