"""`accumulate`, `mask`, `active_mask` and `items`, against a dict."""

import pytest
import torch

from containers.helpers import contents, keys_of, two_value_map, used_map, values_of
from spatial_hash import HashMap, HashSet, scatter
from support import assert_identical, assert_same, needs_torchscript, no_waiting, threads

COMBINE = {
    "insert": lambda old, new: old,
    "activate": lambda old, new: old,
    "assign": lambda old, new: new,
    "sum": lambda old, new: old + new,
    "max": max,
    "min": min,
}


def apply(model, call, numbers, values, mask):
    """The flags that the call gives, for a dict from numbers to lists of values."""
    flags = []
    for number, row, counts in zip(numbers, values, mask, strict=True):
        flags.append(counts and (number in model) == (call == "erase"))
        if counts and call == "erase":
            model.pop(number, None)
        elif counts and number in model:
            model[number] = list(map(COMBINE[call], model[number], row))
        elif counts:
            model[number] = [0] * len(row) if call == "activate" else row
    return flags


@pytest.mark.parametrize("capacity", [1, 2_000_000])
def test_a_map_agrees_with_a_dict(device, backend, capacity):
    ours, model = two_value_map(capacity, device, backend=backend), {}
    for step, call in enumerate(["sum", "erase", *COMBINE, "erase"] * 2):
        count = [700, 0, 1, 40, 1500][step % 5]
        numbers, values = torch.randint(60 * step + 9, (count,)), torch.randint(-9, 9, (count, 3))
        mask = torch.rand(count) < [0.6, 1, 0.1, 0.9][step % 4]
        keys, options = keys_of(numbers, device), {"mask": mask.to(device)} if step % 4 != 1 else {}
        given = [values[:, :2].float().to(device), values[:, 2].to(device)]
        if call == "erase":
            flags = ours.erase(keys, **options)
        else:
            arguments = {"activate": [], "insert": [given], "assign": [given]}.get(
                call, [given, call]
            )
            rows, flags = getattr(ours, call, ours.accumulate)(keys, *arguments, **options)
            assert torch.equal(rows, ours.find(keys)[0].where(mask.to(device), -1))
        assert flags.tolist() == apply(
            model, call, numbers.tolist(), values.tolist(), mask.tolist()
        )
        keys, (floats, ints) = ours.items()
        held = torch.cat([floats, ints[:, None]], dim=1).tolist()
        assert dict(zip(keys[:, 0].tolist(), held, strict=True)) == model
        assert torch.equal(ours.active_mask().nonzero()[:, 0], ours.find(keys)[0].long())


@pytest.mark.parametrize("count", [3000, 600_000])
def test_a_mask_is_as_if_its_keys_were_not_given(device, backend, count):
    keys = torch.randint(count // 4, (count, 1), device=device) // torch.tensor(
        [1, 3], device=device
    )
    keys[1::2], mask = keys[::2], torch.rand(count, device=device) < 0.5
    masked, packed = (HashSet(count, torch.int64, 2, device, backend=backend) for _ in range(2))
    with threads(6):
        rows, inserted = masked.insert(keys, mask)
        erased = masked.erase(keys, ~mask)
    assert_same([rows[mask], inserted[mask]], packed.insert(keys[mask]))
    assert_same([erased[~mask]], [packed.erase(keys[~mask])])
    assert (rows[~mask] == -1).all() and not inserted[~mask].any() and not erased[mask].any()
    assert_same(masked.insert(keys), packed.insert(keys))


@pytest.mark.parametrize("capacity", [4, 2_000_000])
@pytest.mark.parametrize("method", ["insert", "assign", "accumulate"])
def test_only_keys_that_count_grow_or_overfill_a_map(device, backend, method, capacity):
    keys = torch.arange(capacity + 1, dtype=torch.int32, device=device)
    ones, mask = torch.ones(len(keys), device=device), keys > 0
    if capacity > 4:
        # A small batch, for a large map that is nearly full.
        keys, ones, mask, earlier = keys[:5], ones[:5], mask[:5], keys[5:]
    for grow in (True, False) if capacity == 4 else (False,):
        full = HashMap(
            capacity, torch.int32, 1, torch.float32, (), device, backend=backend, grow=grow
        )
        full.activate(earlier if capacity > 4 else keys[:0])
        assert getattr(full, method)(keys, ones, mask=mask)[1].tolist() == mask.tolist()
        assert (full.capacity(), full.refused_inserts()) == (capacity, 0)
    rows, _ = getattr(full, method)(keys, ones + 1, mask=keys != 2)
    assert (rows >= 0).tolist() == [False, True, False, True, True] and full.refused_inserts() == 1
    assert full.lookup(keys).tolist() == [0, 1, 1, 1, 1]


def test_a_large_masked_batch_grows_a_map_to_its_distinct_keys(device):
    keys, ours = torch.arange(2**21 + 5, device=device) % 3000, HashSet(0, torch.int64, 1, device)
    for _ in range(2):
        ours.insert(keys, keys < 1000)
        assert (len(ours), ours.capacity(), ours.refused_inserts()) == (1000, 1000, 0)


DTYPES = ["float32", "float64", "float16", "bfloat16", "int8", "int64", "uint64", "bool"]


@pytest.mark.parametrize("reduce", ["sum", "max", "min"])
@pytest.mark.parametrize(("dtype", "shape"), [*[(it, (3,)) for it in DTYPES], ("float32", (2, 4))])
def test_it_is_a_scatter_of_the_stored_and_the_given(device, reduce, dtype, shape):
    dtype, numbers = getattr(torch, dtype), torch.randint(50, (900,)).clamp(max=30)
    values = torch.randn(900, *shape, dtype=torch.float64) * 10 ** torch.randint(9, (900, *shape))
    if dtype.is_floating_point:
        values[3], values[8], values[9] = torch.nan, torch.inf, -torch.inf
    values = (values / 1e6 if dtype.is_floating_point else values.long() // 9).to(dtype)
    ours, keys = HashMap(0, torch.int32, 3, dtype, shape, device), keys_of(numbers, device)
    rows, _ = ours.accumulate(keys[:20], values[:20].to(device), reduce)
    stored = ours.items()[1].cpu()
    assert_identical_or_nan(stored, scatter(values[:20], rows.cpu(), len(stored), reduce).to(dtype))
    rows, _ = ours.accumulate(keys, values.to(device), reduce)
    index = torch.cat([torch.arange(len(stored)), rows.cpu()])
    expected = scatter(torch.cat([stored, values]), index, len(ours), reduce).to(dtype)
    assert_identical_or_nan(ours.items()[1].cpu(), expected)


def assert_identical_or_nan(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("capacity", [30_000, 1_000_000])
def test_a_large_batch_gives_the_same_bits_anywhere(device, capacity):
    keys, values = keys_of(torch.randn(100_000).mul(15).pow(2).long()), torch.randn(100_000, 4) ** 7
    results = []
    for place, count in [("cpu", 1), (device, 3)]:
        ours = HashMap(capacity, torch.int32, 3, torch.float32, 4, place)
        with threads(count):
            for _ in range(2):
                rows, _ = ours.accumulate(keys.to(place), values.to(place))
        results.append(ours.items()[1].cpu())
    assert_identical(*results)
    expected = torch.zeros(len(ours), 4).double().index_add_(0, rows.cpu(), 2 * values.double())
    torch.testing.assert_close(results[0], expected.float())


def test_arguments_may_be_the_maps_own_buffers(device, backend):
    ours = HashMap(
        6, torch.int32, 1, [torch.bool, torch.float32], [(), ()], device, backend=backend
    )
    numbers = torch.arange(1, 6, dtype=torch.int32, device=device)
    ours.insert(numbers, [numbers != 2, numbers.float()])
    ours.erase(numbers[4:])
    ours.accumulate(ours.key_tensor(), ours.value_tensors(), mask=ours.active_mask())
    assert ours.lookup(numbers)[1].tolist() == [2, 4, 6, 8, 0]
    # The first buffer is the mask, and is cleared before the second is written.
    nothing = [torch.zeros_like(buffer) for buffer in ours.value_tensors()]
    ours.accumulate(ours.key_tensor(), nothing, "min", ours.value_tensor(0))
    assert ours.lookup(numbers, -1)[1].tolist() == [0, 4, 0, 0, 0]
    ours.erase(ours.key_tensor(), ours.active_mask() & (ours.value_tensor(1) == 0))
    assert ours.items()[0].tolist() == [[2]]
    ours.clear()
    ours.value_tensor(0).fill_(True)[0] = False
    more = torch.arange(6, dtype=torch.int32, device=device)
    ours.insert(more, [more >= 0, more.float()], ours.value_tensor(0))
    assert len(ours) == 5 and ours.insert(more, [more >= 0, more.float()])[1].sum() == 1


@pytest.mark.parametrize("method", ["insert", "activate", "assign", "accumulate", "erase"])
def test_bad_input_changes_nothing(device, method):
    ours, keys = used_map(device), keys_of(range(30, 90), device)
    before, values = contents(ours), [] if method in ("activate", "erase") else [values_of(keys)]
    good = torch.ones(60, dtype=torch.bool, device=device)
    masks = [
        good[1:],
        good.int(),
        good[:, None],
        good[0],
        good.to("cpu" if good.is_cuda else "meta"),
    ]
    for mask in masks:
        with pytest.raises(RuntimeError, match="mask must be"):
            getattr(ours, method)(keys, *values, mask=mask)
    if method == "accumulate":
        with pytest.raises(ValueError, match=r'reduce must be "sum", "max" or "min", got "mean"'):
            ours.accumulate(keys, *values, "mean")
        with pytest.raises(RuntimeError, match=r"values\[1\] must be torch.int64"):
            ours.accumulate(keys, [values[0][0], values[0][1].int()])
        waves = HashMap(99, torch.int32, 3, torch.complex64, (), device)
        with pytest.raises(TypeError, match="values must be real"):
            waves.accumulate(keys, good.to(torch.complex64))
        assert len(waves) == 0
    assert contents(ours) == before and ours.capacity() == 50


class Fusion(torch.nn.Module):
    def __init__(self, device, capacity=64, **options):
        super().__init__()
        self.map = two_value_map(capacity, device, **options)

    def forward(self, keys: torch.Tensor, weights: torch.Tensor) -> list[torch.Tensor]:
        values = [weights, keys[:, 1].long()]
        rows, inserted = self.map.accumulate(keys, values, "sum", weights[:, 0] > 0)
        self.map.assign(keys, values, weights[:, 1] > 1)
        is_heavy = self.map.value_tensor(0)[:, 0] > 2
        erased = self.map.erase(self.map.key_tensor(), self.map.active_mask() & is_heavy)
        return [rows, inserted, erased, self.map.lookup(keys)[0]]


def frame(device):
    return keys_of(torch.randint(40, (70,)), device), torch.randn(70, 2, device=device)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "way", ["compile", *(pytest.param(it, marks=needs_torchscript) for it in ("script", "trace"))]
)
def test_compilers(device, way):
    options = {"grow": False} if way == "compile" else {"capacity": 2}
    model, eager = Fusion(device, **options), Fusion(device, **options)
    if way == "trace":
        compiled = torch.jit.trace(model, first := frame(device), check_trace=False)
        eager(*first)
    elif way == "script":
        compiled = model = torch.jit.script(model)
    else:
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for _ in range(3):
        given = frame(device)
        assert_identical(compiled(*given), eager(*given))
    assert_identical(model.map.items(), eager.map.items())


@pytest.mark.caching_allocator
def test_fusion_replays_in_a_graph(cuda, backend):
    model, eager = (Fusion(cuda, grow=False, backend=backend) for _ in range(2))
    given = frame(cuda)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = model(*given)
    for _ in range(4):
        for old, new in zip(given, frame(cuda), strict=True):
            old.copy_(new)
        graph.replay()
        with no_waiting():
            expected = eager(*given)
        assert_identical(found, expected)


@pytest.mark.parametrize("method", ["assign", "accumulate"])
def test_memory_follows_the_batch(cuda, method):
    ours, keys = two_value_map(10**7, cuda, grow=False), keys_of(range(16), cuda)
    torch.cuda.reset_peak_memory_stats()
    getattr(ours, method)(keys, values_of(keys))
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 2**20
