"""The operators' results, against a dict."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from map_model import (
    KEY_DTYPES,
    LONG_BATCH,
    MANY_THREADS,
    CheckedMap,
    as_tuples,
    distinct_keys,
    lengthened,
    new_map,
    ops,
)
from support import assert_identical, threads

# On CUDA a flat table wipes the marks of erased slots once this header word passes this count.
MARKS_WORD, MAX_MARKS = 3, 2**27

STEPS = st.lists(
    st.tuples(
        st.sampled_from(["insert"] * 4 + ["erase"] * 3 + ["find", "reserve", "clear"]),
        st.lists(st.integers(0, 149), max_size=120),
    ),
    max_size=14,
)


@pytest.mark.parametrize(
    ("dtype", "key_dim"), [(torch.int16, 1), (torch.int32, 3), (torch.int64, 3)], ids=str
)
@given(capacity=st.integers(0, 100), steps=STEPS)
def test_random_sequences(device, backend, dtype, key_dim, capacity, steps):
    torch.manual_seed(capacity)
    universe = distinct_keys(150, "cpu", key_dim, dtype)
    map_ = CheckedMap(capacity, device, backend, key_dim, dtype)
    for action, picks in steps:
        if action == "clear":
            map_.clear()
        elif action == "reserve":
            map_.reserve(len(picks))
        else:
            getattr(map_, action)(universe[picks])
    map_.check()
    map_.find(universe)


def churn(map_, universe, rounds, batch):
    def draw(count):
        return universe[torch.randint(len(universe), (count,))]

    for _ in range(rounds):
        map_.insert(draw(batch))
        map_.erase(draw(batch // 2))
        map_.erase(draw(batch // 40))
        map_.insert(draw(batch // 40))
    map_.check()
    map_.find(universe)


@pytest.mark.parametrize("key_dim", range(1, 7))
@pytest.mark.parametrize("dtype", KEY_DTYPES, ids=str)
def test_every_key_format(device, dtype, key_dim, backend):
    limits = torch.iinfo(dtype)
    extremes = torch.tensor([0, 1, -1, limits.min, limits.max], dtype=dtype)
    # Keys that differ in one element only, and hold each value that could pass for a marker.
    universe = extremes[torch.randint(5, (1500, key_dim))]
    universe = torch.cat([universe, distinct_keys(1500, "cpu", key_dim, dtype)])
    churn(CheckedMap(2500, device, backend, key_dim, dtype), universe, rounds=2, batch=3000)


@pytest.mark.parametrize("thread_count", [1, 7])
@pytest.mark.parametrize("key_dim", [3, 4])
def test_large_batches_on_any_number_of_threads(device, backend, key_dim, thread_count):
    universe = distinct_keys(30_000, "cpu", key_dim)
    with threads(thread_count):
        map_ = CheckedMap(26_000, device, backend, key_dim)
        churn(map_, universe, rounds=3, batch=40_000)
        map_.reserve(70_000)
        map_.check()


@pytest.mark.parametrize("key_dim", [1, 3, 4])
@pytest.mark.parametrize("capacity", [5500, 6000])
def test_batches_of_mostly_present_keys(device, backend, key_dim, capacity):
    """The smaller map refuses the batch at its end."""
    universe = distinct_keys(6000, "cpu", key_dim)
    map_ = CheckedMap(capacity, device, backend, key_dim)
    map_.insert(universe[:4000])
    map_.erase(universe[:300])
    picks = torch.rand(75_000) * torch.linspace(4000, 6000, 75_000)
    with threads(3):
        map_.insert(universe[picks.long()])
    assert map_.refusals == (capacity < 6000)
    map_.check()
    map_.find(universe)


@pytest.mark.parametrize("key_dim", [1, 3, 4])
def test_long_batches_on_many_threads_give_what_one_thread_does(device, backend, key_dim):
    """The other tests hold the one thread to a dict."""
    universe = distinct_keys(3 * LONG_BATCH, "cpu", key_dim)
    picks = [torch.randint(span * LONG_BATCH // 2, (LONG_BATCH,)) for span in (3, 2, 6, 3, 3)]

    def run(device, backend):
        first, erased, refused, second, third = (universe[pick].to(device) for pick in picks)
        state = new_map(LONG_BATCH, device, backend, key_dim)
        results = [
            *ops.hashmap_insert(*state, first),
            ops.hashmap_erase(*state, erased),
            *ops.hashmap_insert(*state, refused),
            *ops.hashmap_insert(*state, lengthened(second[:150_000])),
            ops.hashmap_erase(*state, third[:1000]),
        ]
        state = ops.hashmap_reserve(*state, 2 * LONG_BATCH)
        results += [*ops.hashmap_insert(*state, third), ops.hashmap_erase(*state, first[:1000])]
        assert ops.hashmap_refusals(*state) == 1 and ops.hashmap_size(*state) > LONG_BATCH
        state = ops.hashmap_reserve(*state, 0)
        return [*results, *ops.hashmap_find(*state, universe.to(device)), state[1]]

    with threads(1):
        expected = run("cpu", "flat")
    with threads(MANY_THREADS):
        for ours, reference in zip(run(device, backend), expected, strict=True):
            assert torch.equal(ours.cpu(), reference)


@pytest.mark.parametrize("pattern", ["lattice", "line", "multiples", "runs", "one key"])
def test_regular_keys(device, backend, pattern):
    index = torch.arange(20_000, dtype=torch.int32)
    zero = torch.zeros_like(index)
    columns = {
        "lattice": [index // 729 - 9, index // 27 % 27 - 9, index % 27 - 9],
        "line": [zero, zero, index],
        "multiples": [index * 1024, index % 7 * 1024, zero],
        "runs": [index // 5 % 1000, zero, zero],
        "one key": [zero, zero, zero],
    }
    keys = torch.stack(columns[pattern], dim=1)
    map_ = CheckedMap(len(keys), device, backend)
    map_.insert(keys)
    map_.insert(keys.flip(0))
    map_.erase(keys[5000:])
    map_.check()


def test_an_erased_slot_hides_no_live_key(device, backend):
    keys = torch.arange(1000)
    map_ = CheckedMap(1000, device, backend, 1, torch.int64)
    map_.insert(keys)
    map_.erase(keys[::2])
    map_.insert(keys[1::2])
    map_.check()
    map_.erase(keys[1::2])
    map_.check()
    assert not map_.rows


@pytest.mark.parametrize("capacity", [0, 1, 50, 20_000])
@pytest.mark.parametrize(("excess", "key_dim"), [(1, 3), (1, 4), (100_000, 3)])
def test_a_batch_that_does_not_fit_is_refused_whole(device, backend, capacity, excess, key_dim):
    keys = distinct_keys(capacity + excess, "cpu", key_dim)
    map_ = CheckedMap(capacity, device, backend, key_dim)
    map_.insert(keys[: capacity // 2])
    map_.erase(keys[: capacity // 4])
    key_buffer = map_.state[1].clone()
    map_.insert(keys.flip(0))
    assert map_.refusals == 1
    assert torch.equal(map_.state[1], key_buffer)
    map_.check()
    map_.insert(keys[:capacity].repeat(2, 1))
    assert len(map_.rows) == capacity
    map_.check()


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize(
    ("dtype", "key_dim"), [(torch.int32, 3), (torch.int16, 3), (torch.int64, 5)]
)
def test_a_batch_refused_near_its_end_restores_freed_and_unused_rows(
    device, backend, dtype, key_dim, thread_count
):
    keys = distinct_keys(64_000, "cpu", key_dim, dtype)
    map_ = CheckedMap(60_000, device, backend, key_dim, dtype)
    with threads(thread_count):
        map_.insert(keys[:30_000])
        map_.erase(keys[torch.randperm(30_000)[:20_000]])
        before = [map_.state[0][32 : 32 + 20_000].clone(), map_.state[1].clone()]
        map_.insert(keys.flip(0).repeat_interleave(2, dim=0))
        assert map_.refusals == 1
        assert_identical([map_.state[0][32 : 32 + 20_000], map_.state[1]], before)
        map_.find(keys)
        map_.insert(keys[:60_000].flip(0).repeat_interleave(2, dim=0))
        map_.check()


@pytest.mark.parametrize("key_dim", [1, 3, 4])
def test_erases_go_on_when_their_marks_run_out(cuda, key_dim):
    map_ = CheckedMap(2500, cuda, "flat", key_dim)
    map_.state[0][MARKS_WORD] = MAX_MARKS - 3 * LONG_BATCH // 2
    universe = distinct_keys(2600, "cpu", key_dim)
    for start in (0, 500, 1000):
        churn(map_, universe, rounds=1, batch=3000)
        map_.erase(lengthened(universe[start : start + 1000]))
    churn(map_, universe, rounds=1, batch=3000)
    assert map_.state[0][MARKS_WORD] < 2 * LONG_BATCH


@pytest.mark.parametrize("thread_count", [1, MANY_THREADS])
def test_slots_with_the_marks_of_a_cuda_erase_are_empty(device, thread_count):
    capacity, keys = 16_384, distinct_keys(24_000)
    map_ = CheckedMap(capacity, device, "flat", 3)
    map_.insert(keys[:capacity])
    states = map_.state[0][32 + capacity :][: 4 * (2 * capacity + 8) : 4]
    was_live = states & 0x7FFFFFFF != 0
    map_.erase(keys[:12_000])
    states[was_live & (states & 0x7FFFFFFF == 0)] |= 0x7FFFFFFF
    map_.state[0][MARKS_WORD] = 12_000
    with threads(thread_count):
        map_.find(keys)
        map_.erase(keys[:16_000])
        map_.insert(keys[8000:])
    assert map_.refusals == 0
    map_.check()


@pytest.mark.parametrize("thread_count", [1, MANY_THREADS])
def test_a_flat_table_keeps_no_trace_of_erased_keys_or_refused_batches(device, thread_count):
    """A slot's first word is its state; the counts of passing keys end the table."""
    capacity, keys = 4096, distinct_keys(LONG_BATCH, device)
    table, key_buffer = new_map(capacity, device)
    with threads(thread_count):
        for start in range(0, 32_768, capacity):
            ops.hashmap_insert(table, key_buffer, keys[start : start + capacity - 10])
            ops.hashmap_insert(table, key_buffer, keys)
            ops.hashmap_erase(table, key_buffer, keys[start : start + 100])
            ops.hashmap_erase(table, key_buffer, keys)
        table[MARKS_WORD] = MAX_MARKS
        ops.hashmap_erase(table, key_buffer, keys)
    slots_start = 32 + capacity
    slots_end = slots_start + 16 * len(ops.hashmap_bucket_sizes(table, key_buffer))
    assert not table[slots_start:slots_end:4].any()
    assert not table[slots_end:].any()


@pytest.mark.parametrize("key_dim", [1, 3, 5])
@pytest.mark.parametrize("dtype", KEY_DTYPES, ids=str)
def test_a_map_moves_between_devices(cuda, backend, dtype, key_dim):
    universe = distinct_keys(3000, "cpu", key_dim, dtype)
    map_ = CheckedMap(2800, "cpu", backend, key_dim, dtype)
    for device in [cuda, "cpu", cuda]:
        sizes = ops.hashmap_bucket_sizes(*map_.state)
        map_.move(device)
        assert torch.equal(ops.hashmap_bucket_sizes(*map_.state).cpu(), sizes.cpu())
        churn(map_, universe, rounds=1, batch=4000)


@pytest.mark.parametrize(("count", "key_dim"), [(2_000_000, 3), (4_100_000, 3), (4_100_000, 5)])
@pytest.mark.parametrize("share", [1, 0.99, 0.1, "scan"])
def test_millions_of_keys_get_the_same_rows_on_both_devices(cuda, backend, count, key_dim, share):
    if share == "scan":
        picks = torch.arange(count) // 10 + torch.randint(100, (count,))
    else:
        picks = torch.randperm(count) % int(share * count)
    keys = distinct_keys(count, "cpu", key_dim)[picks]

    def run(device):
        state, batch = new_map(count, device, backend, key_dim), keys.to(device)
        # The allocator hands this memory out again as scratch, which no memset clears.
        torch.full((4 * count,), -1, dtype=torch.int32, device=device)
        return [
            *ops.hashmap_insert(*state, batch),
            ops.hashmap_erase(*state, batch[:1_200_000]),
            *ops.hashmap_insert(*state, batch.flip(0)),
            *ops.hashmap_find(*state, batch),
            state[1],
        ]

    for ours, reference in zip(run(cuda), run("cpu"), strict=True):
        assert torch.equal(ours.cpu(), reference)


@pytest.mark.parametrize("dtype", KEY_DTYPES, ids=str)
def test_find_neighbors_treats_a_sum_outside_the_dtype_as_missing(device, backend, dtype):
    limits = torch.iinfo(dtype)
    values = torch.tensor([limits.min, limits.min + 1, -1, 0, 1, limits.max - 1, limits.max])
    keys = torch.cartesian_prod(values, values, values).to(dtype)
    steps = torch.tensor([-1, 0, 1])
    offsets = torch.cat([torch.cartesian_prod(steps, steps, steps), torch.tensor([[2**32, 0, 0]])])
    map_ = CheckedMap(len(keys), device, backend, 3, dtype)
    map_.insert(keys[torch.randperm(len(keys))[:250]])
    rows = ops.hashmap_find_neighbors(*map_.state, keys.to(device), offsets.to(device))
    assert rows.dtype == torch.int32
    assert rows.tolist() == [
        [map_.rows.get((x + dx, y + dy, z + dz), -1) for dx, dy, dz in offsets.tolist()]
        for x, y, z in as_tuples(keys)
    ]


@pytest.mark.parametrize(("backend", "capacity"), [("flat", 500_000_000), ("slab", 10**9)])
def test_a_huge_table(cuda, backend, capacity):
    """The flat table has over 16 GiB, and the slab pool starts past 2**30 words."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 38 * 2**30:
        pytest.skip("needs 38 GiB of free GPU memory")
    state, batch = new_map(capacity, cuda, backend), 100_000_000

    def batches():
        for start in range(0, capacity, batch):
            rows = torch.arange(start, start + batch, dtype=torch.int32, device=cuda)
            yield rows, torch.stack([rows % 1000, rows // 1000, rows * 7], dim=1)

    for rows, keys in batches():
        assert torch.equal(ops.hashmap_insert(*state, keys)[0], rows)
    for _, keys in batches():
        assert ops.hashmap_erase(*state, keys[::2]).all()
    for rows, keys in batches():
        assert torch.equal(ops.hashmap_find(*state, keys)[0], rows.where(rows % 2 == 1, -1))
    assert ops.hashmap_size(*state) == capacity // 2
