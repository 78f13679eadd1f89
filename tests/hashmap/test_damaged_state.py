"""State comes from files, so a table may hold anything."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from map_model import LONG_BATCH, MANY_THREADS, distinct_keys, lengthened, new_map, ops
from support import threads

CAPACITY = 300
MARGIN = 4096


def fenced(tensor):
    """A copy in the middle of a larger tensor, and the margins around it."""
    whole = tensor.new_full((tensor.numel() + 2 * MARGIN,), 77)
    return whole[MARGIN:-MARGIN].view_as(tensor).copy_(tensor), [whole[:MARGIN], whole[-MARGIN:]]


def size_if_sound(table, key_buffer):
    """By the heap and the keys alone, which is all that a rebuilt table can have wrong."""
    used, freed, refusals = table[:3].tolist()
    if not 0 <= freed <= used <= len(key_buffer) or refusals < 0:
        return None
    rows = set(range(used)) - set(table[32 : 32 + freed].tolist())
    keys = {tuple(key) for key in key_buffer[sorted(rows)].tolist()}
    return len(rows) if len(keys) == len(rows) == used - freed else None


@pytest.mark.parametrize("key_dim", [1, 3, 5])
@given(
    seed=st.integers(0, 2**31),
    share=st.sampled_from([0.01, 0.2, 1.0]),
    # Small numbers pass for rows and links, which large ones seldom do.
    span=st.sampled_from(
        [(0, 24), (0, 700), (-(2**31), -(2**31) + 700), (-(2**31), 2**31), (-1, 0)]
    ),
)
# One that stays sound, and one that does not.
@example(seed=1, share=0.0, span=(0, 24))
@example(seed=1, share=1.0, span=(-1, 0))
def test_no_operator_hangs_or_strays(device, backend, key_dim, seed, share, span):
    torch.manual_seed(seed)
    keys = distinct_keys(500, device, key_dim)
    table, key_buffer = new_map(CAPACITY, device, backend, key_dim)
    ops.hashmap_insert(table, key_buffer, keys[:250])
    ops.hashmap_erase(table, key_buffer, keys[:50])
    noise = torch.randint(*span, table.shape, device=device).int()
    table, table_margins = fenced(noise.where(torch.rand(len(table), device=device) < share, table))
    key_buffer, key_margins = fenced(key_buffer)
    values, value_margins = fenced(torch.zeros(CAPACITY, device=device))

    state = table, key_buffer
    batches = [keys[200:280].repeat(3, 1), keys]
    if seed % 4 == 0:
        with threads(MANY_THREADS):
            for batch in map(lengthened, batches):
                assert ops.hashmap_insert(*state, batch, values)[0].max() < CAPACITY
                ops.hashmap_erase(*state, batch)
    for batch in batches:
        rows = [
            ops.hashmap_insert(*state, batch, values)[0],
            ops.hashmap_find(*state, batch)[0],
            ops.hashmap_find_neighbors(*state, batch, keys[:2] * 0),
            ops.hashmap_active_indices(*state),
        ]
        assert all(((row >= -1) & (row < CAPACITY)).all() for row in rows)
        ops.hashmap_erase(*state, batch)
    assert ops.hashmap_bucket_sizes(*state).sum() <= CAPACITY
    rebuilt = ops.hashmap_reserve(*state, 400)
    if (size := size_if_sound(*rebuilt)) is None:
        with pytest.raises(RuntimeError, match="is damaged"):
            ops.hashmap_check(*rebuilt)
    else:
        assert ops.hashmap_check(*rebuilt) == size
    assert all((margin == 77).all() for margin in table_margins + key_margins + value_margins)


@pytest.mark.parametrize("word", [-1, -(2**31), 50_000])
@pytest.mark.parametrize("thread_count", [1, MANY_THREADS])
def test_a_large_table_of_one_repeated_word_is_not_walked_by_every_key(
    device, backend, word, thread_count
):
    """It would take hours if it were."""
    keys, state = distinct_keys(LONG_BATCH, device), new_map(1_000_000, device, backend)
    state[0][32:] = word
    with threads(thread_count):
        assert not ops.hashmap_find(*state, keys)[1].any()
        assert not ops.hashmap_erase(*state, keys).any()
        assert ops.hashmap_insert(*state, keys)[0].max() < 1_000_000


def half_erased(device, backend):
    keys, state = distinct_keys(100, device), new_map(CAPACITY, device, backend)
    ops.hashmap_insert(*state, keys)
    ops.hashmap_erase(*state, keys[:50])
    return keys, *state


def test_reserve_clears_the_count_of_claims(device):
    table, key_buffer = new_map(50_000, device)
    table[4] = -1
    with pytest.raises(RuntimeError, match="counts -1 claims"):
        ops.hashmap_check(table, key_buffer)
    state, keys = ops.hashmap_reserve(table, key_buffer, 0), distinct_keys(50_000, device)
    ops.hashmap_check(*state)
    assert ops.hashmap_insert(*state, keys)[1].all()


def test_reserve_rebuilds_the_slots_from_the_heap_and_the_keys(device, backend):
    keys, table, key_buffer = half_erased(device, backend)
    table[32 + CAPACITY :].random_()
    with pytest.raises(RuntimeError, match="does not find the key in row"):
        ops.hashmap_check(table, key_buffer)
    indices, _ = ops.hashmap_find(*ops.hashmap_reserve(table, key_buffer, 0), keys)
    assert indices.tolist() == [-1] * 50 + list(range(50, 100))


@pytest.mark.parametrize("change", [-500, -2, 2, 5000])
def test_reserve_takes_a_table_of_another_length(device, backend, change):
    keys, table, key_buffer = half_erased(device, backend)
    other = table.new_empty(len(table) + change).random_()
    other[: 32 + CAPACITY] = table[: 32 + CAPACITY]
    with pytest.raises(RuntimeError, match="must go through hashmap_reserve"):
        ops.hashmap_find(other, key_buffer, keys)
    state = ops.hashmap_reserve(other, key_buffer, 400)
    assert state[0].shape == new_map(400, device, backend)[0].shape
    assert ops.hashmap_insert(*state, keys)[0].tolist() == [*range(49, -1, -1), *range(50, 100)]


def test_reserve_refuses_a_key_buffer_that_lacks_the_tables_rows(device, backend):
    _, table, key_buffer = half_erased(device, backend)
    with pytest.raises(RuntimeError, match="100 rows used and 50 freed, of 99"):
        ops.hashmap_reserve(table, key_buffer[:99], 400)


@pytest.mark.parametrize(
    ("word", "value", "message"),
    [
        (0, 301, "301 rows used"),
        (1, 101, "101 freed"),
        (2, -1, "-1 refusals"),
        (32, 1, "free rows are not distinct"),
        (32, 100, "rows below 100"),
    ],
)
def test_check_names_a_fault_of_the_heap(device, word, value, message):
    _, table, key_buffer = half_erased(device, "flat")
    table[word] = value
    with pytest.raises(RuntimeError, match=message):
        ops.hashmap_check(table, key_buffer)


def test_check_names_two_rows_with_one_key(device, backend):
    _, table, key_buffer = half_erased(device, backend)
    key_buffer[70] = key_buffer[60]
    with pytest.raises(RuntimeError, match=r"rows (60 and 70|70 and 60) hold the same key"):
        ops.hashmap_check(*ops.hashmap_reserve(table, key_buffer, 0))
