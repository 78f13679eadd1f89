"""`HashMap` and `HashEmbedding`: churn, growth, and what the methods add to the operators."""

import statistics
import time
import timeit
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from spatial_hash import HashEmbedding, HashMap

from ..harness import Row, median_ms

operators = torch.ops.spatial_hash


def run(device: str, sizes: list[int] | None) -> Iterator[Row]:
    yield from method_overhead(device)
    for size in sizes or [1_000_000]:
        yield churn(device, size)
        yield from values(device, size)
        yield embedding_step(device, size)
    for size in sizes or [16_000_000]:
        yield growth(device, size)


def scattered_keys(start: int, count: int, device: str) -> Tensor:
    """Distinct int32 3-vectors in no spatial order: an odd factor permutes 30-bit numbers."""
    numbers = torch.arange(start, start + count, device=device) * 0x2545F491
    return torch.stack([(numbers >> shift) & 1023 for shift in (0, 10, 20)], dim=1).int()


def new_map(capacity: int, device: str, width: int = 1) -> HashMap:
    return HashMap(capacity, torch.int32, 3, torch.float32, width, device)


def once_ms(call: Callable[[], object], device: str) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    call()
    wait()
    return 1e3 * (time.perf_counter() - start)


def method_overhead(device: str) -> Iterator[Row]:
    small, keys = new_map(100_000, device), scattered_keys(0, 16, device)
    state, buffer = (small.key_index.table, small.key_index.key_buffer), small.value_tensor()
    ones = torch.ones(16, 1, device=device)
    pairs = {
        "insert": (
            lambda: small.insert(keys, ones),
            lambda: operators.hashmap_insert(*state, keys, buffer, ones),
        ),
        "find": (lambda: small.find(keys), lambda: operators.hashmap_find(*state, keys)),
        "erase": (lambda: small.erase(keys), lambda: operators.hashmap_erase(*state, keys)),
    }

    def call_us(call: Callable[[], object]) -> float:
        return once_ms(lambda: timeit.timeit(call, number=100), device) * 1e3 / 100

    for name, (method, operator) in pairs.items():
        # In turns, so that both see the same drift of the machine's speed.
        turns = [(call_us(method), call_us(operator)) for _ in range(100)]
        ours, theirs = map(statistics.median, zip(*turns, strict=True))
        yield Row(f"HashMap.{name}", 16, ours, "its operator", theirs, "us")


def churn(device: str, capacity: int) -> Row:
    tenth = capacity * 9 // 100
    held, ones = new_map(capacity, device), torch.ones(tenth, 1, device=device)
    held.activate(scattered_keys(0, 10 * tenth, device))
    held.erase(scattered_keys(10 * tenth, tenth, device))  # Absent keys, to load the kernels.
    times = []
    for step in range(1000):
        old, new = (scattered_keys(n * tenth, tenth, device) for n in (step, step + 10))
        times.append(
            once_ms(lambda old=old, new=new: (held.erase(old), held.insert(new, ones)), device)
        )
    assert (held.size(), held.capacity()) == (10 * tenth, capacity)
    first, last = statistics.median(times[:10]), statistics.median(times[-10:])
    return Row("churn at 90%, last 10 of 1000 rounds", capacity, last, "the first 10", first)


def growth(device: str, size: int) -> Row:
    batches = scattered_keys(0, size, device).chunk(160)
    ones = torch.ones(len(batches[0]), 1, device=device)

    def fill_ms(capacity: int) -> float:
        filled = new_map(capacity, device)
        elapsed = once_ms(lambda: [filled.insert(b, ones[: len(b)]) for b in batches], device)
        assert filled.size() == size
        return elapsed

    grown, reserved = (statistics.median(fill_ms(c) for _ in range(3)) for c in (1000, size))
    return Row("growth from 1000 in 160 batches", size, grown, "a reserved map", reserved)


def values(device: str, size: int) -> Iterator[Row]:
    features, keys = new_map(2 * size, device, width=8), scattered_keys(0, 2 * size, device)
    given = torch.rand(size, 8, device=device)
    features.insert(keys[:size], given)
    queries, buffer = keys[torch.randperm(2 * size)[:size]], features.value_tensor()

    def find_and_index() -> Tensor:
        rows, found = features.find(queries)
        return buffer.index_select(0, rows.clamp(min=0)).mul_(found[:, None])

    assert torch.equal(features.lookup(queries), find_and_index())
    ours, theirs = (
        median_ms(lambda: features.lookup(queries), device),
        median_ms(find_and_index, device),
    )
    yield Row("lookup of 8 floats, half missing", size, ours, "find, index_select", theirs)

    # The keys are distinct, or the peer would have no defined winner.
    ours = median_ms(lambda: features.assign(queries, given), device)
    theirs = median_ms(lambda: buffer.index_put_([features.activate(queries)[0]], given), device)
    yield Row("assign of 8 floats", size, ours, "activate, index_put_", theirs)


def embedding_step(device: str, size: int) -> Row:
    keys, rows = scattered_keys(0, size, device), torch.randint(size, (size // 10,), device=device)
    hashed = HashEmbedding(16, 3, capacity=size, device=device)
    hashed(keys)

    def step_ms(embedding: torch.nn.Module, batch: Tensor) -> float:
        optimizer = torch.optim.Adam(embedding.parameters(), fused=True)

        def step() -> None:
            optimizer.zero_grad()
            (embedding(batch) - 1).square().sum().backward()
            optimizer.step()

        return median_ms(step, device)

    ours, theirs = (
        step_ms(hashed, keys[rows]),
        step_ms(torch.nn.Embedding(size, 16, device=device), rows),
    )
    return Row(
        "HashEmbedding Adam step, a tenth of keys", size, ours, "nn.Embedding, given rows", theirs
    )
