"""An embedding's `interpolate` and random start, and what an eviction costs its optimizer."""

import itertools
import math

import pytest
import torch
from torch.func import functional_call
from torch.nn.functional import grid_sample
from torch.utils._python_dispatch import TorchDispatchMode

from containers.helpers import keys_of, through_torch_save
from spatial_hash import HashEmbedding
from support import assert_identical, needs_torchscript, no_waiting


def new_grid(dims, device, width=3, **options):
    return HashEmbedding(width, dims, device=device, **{"init_std": 1.0, **options}).double()


def by_lookups(grid, points):
    corners = torch.tensor([*itertools.product((0, 1), repeat=grid.key_dim)], device=points.device)
    above = (points - points.floor())[..., None, :]
    shares = above.where(corners == 1, 1 - above).prod(dim=-1, keepdim=True)
    return (shares * grid((points.floor()[..., None, :] + corners).int())).sum(dim=-2)


@pytest.mark.parametrize("dims", [2, 3])
def test_it_equals_grid_sample(device, dims):
    dense = torch.randn(1, 4, *[5] * dims, dtype=torch.float64, device=device, requires_grad=True)
    keys = torch.cartesian_prod(*[torch.arange(5, device=device)] * dims)
    grid = HashEmbedding.from_pretrained(dense[0].flatten(1).T, False, keys=keys).eval()
    points = (torch.rand(200, dims, dtype=torch.float64, device=device) * 7 - 1.5).requires_grad_()
    places = (points.flip(1) / 2 - 1).view(1, *[1] * (dims - 1), -1, dims)
    expected = grid_sample(dense, places, align_corners=True).view(4, -1).T
    torch.testing.assert_close(found := grid.interpolate(points), expected)
    ours = torch.autograd.grad(found.sin().sum(), [points, grid.weight])
    theirs = torch.autograd.grad(expected.sin().sum(), [points, dense])
    torch.testing.assert_close(ours, (theirs[0], theirs[1][0].flatten(1).T))


@pytest.mark.parametrize(
    "options", [{"capacity": 1}, {"capacity": 9000}, {"sparse": True}], ids=str
)
@pytest.mark.parametrize("dims", [1, 3, 6])
def test_it_trains_as_lookups_do_through_growth_and_eviction(device, backend, dims, options):
    batches = torch.randn(2, 4, 9, dims, dtype=torch.float64, device=device) * 6 / dims
    batches[0, 0, 0], results = 2, []
    for blend in (HashEmbedding.interpolate, by_lookups):
        grid, points = new_grid(dims, device, backend=backend, **options), batches.clone()
        blends = [blend(grid, each) for each in points.requires_grad_()]
        grid.erase(grid.key_tensor()[:3].clone())
        grid(torch.full((1, dims), 99, dtype=torch.int32, device=device))
        torch.stack(blends).sin().sum().backward()
        results.append([*blends, grid.key_tensor(), points.grad, grid.weight.grad.to_dense()])
        assert grid.weight.grad.is_sparse == grid.sparse
    torch.testing.assert_close(*results)


class Field(torch.nn.Module):
    def __init__(self, grid):
        super().__init__()
        self.grid = grid

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        return self.grid.interpolate(points)


@pytest.mark.parametrize(("dims", "capacity"), [(1, 9), (3, 24), (3, 30)])
def test_derivatives_of_two_orders(device, dims, capacity):
    field = Field(new_grid(dims, device, 1, capacity=capacity))
    points = torch.rand(3, dims, dtype=torch.float64, device=device) * 2 - 1
    field(points[:2])
    given = points.requires_grad_(), field.eval().grid.weight.detach().clone().requires_grad_()

    def blend(points, weight):
        return functional_call(field, {"grid.weight": weight}, points)

    options = {"nondet_tol": 1e-12, "fast_mode": True}
    assert torch.autograd.gradcheck(blend, given, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(blend, given, check_fwd_over_rev=True, **options)
    found = torch.func.hessian(lambda x: field(x).square().sum())(points)
    hessian = torch.autograd.functional.hessian
    expected = hessian(lambda x: by_lookups(field.grid, x).square().sum(), points)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("key_dtype", [torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize("insert", [True, False])
def test_a_point_with_no_cell_gives_and_gets_zeros(device, key_dtype, insert):
    grid, limits = new_grid(2, device, key_dtype=key_dtype), torch.iinfo(key_dtype)
    grid(torch.zeros(1, 2, dtype=key_dtype, device=device))
    rows = [math.nan, math.inf, -math.inf, limits.max, limits.min * (1 + 1e-12), 1e300, limits.min]
    points = torch.tensor([[0.5, row] for row in rows], dtype=torch.float64, device=device)
    blend = grid.interpolate(points.requires_grad_(), insert)
    blend.backward(torch.ones_like(blend).index_fill(0, torch.tensor(0, device=device), math.nan))
    assert not blend[:-1].any() and not points.grad[:-1].any() and not grid.weight.grad[0].any()
    assert len(grid) == 1 + 4 * insert and blend[-1].all() == insert


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_shapes_and_dtypes(device, dtype):
    grid = HashEmbedding(2, 1, device=device, init_std=1).to(dtype)
    points = torch.tensor([0.5, 1.0, -3.25], device=device)
    expected = by_lookups(grid, points[:, None]).to(dtype)
    for given in (points, points.half(), points.double()[:, None]):
        torch.testing.assert_close(grid.interpolate(given), expected)
    assert grid.interpolate(points.new_empty(4, 0, 1)).shape == (4, 0, 2)
    with pytest.raises(RuntimeError, match=r"points must have shape \[..., 1\]"):
        grid.interpolate(points[None])
    with pytest.raises(TypeError, match="points must be floats"):
        grid.interpolate(points.int())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "way", ["compile", *(pytest.param(it, marks=needs_torchscript) for it in ("script", "trace"))]
)
def test_compilers(device, way):
    options = {"grow": False, "capacity": 125} if way == "compile" else {"capacity": 1}
    model, eager = (Field(new_grid(3, device, **options)) for _ in range(2))
    points = torch.rand(40, 3, dtype=torch.float64, device=device) * 4
    if way == "trace":
        compiled = torch.jit.trace(model, points[:2], check_trace=False)
    elif way == "script":
        compiled = torch.jit.script(model)
    else:
        compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    results = []
    for each in (compiled, eager):
        blend, leaves = each(points.requires_grad_()), [points, *each.parameters()]
        moves, weights = torch.autograd.grad(blend.sin().sum(), leaves)
        results.append([blend, moves, weights[:50]])
    torch.testing.assert_close(*results)


@pytest.mark.caching_allocator
def test_it_replays_in_a_graph(cuda):
    grid, eager = (new_grid(3, cuda, capacity=9000, grow=False) for _ in range(2))
    points = torch.rand(500, 3, device=cuda)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = grid.interpolate(points)
    for _ in range(2):
        points.mul_(4)
        graph.replay()
        with no_waiting():
            expected = eager.interpolate(points)
        assert_identical(found, expected)


def test_new_rows_are_independent_normals(device):
    keys = torch.cartesian_prod(*[torch.arange(-60, 60, dtype=torch.int32, device=device)] * 2)
    draws = [new_grid(2, device, init_std=0.5, seed=seed)(keys).detach() * 2 for seed in (0, 1)]
    swapped = draws[0].view(120, 120, 3).transpose(0, 1).flatten(0, 1)
    columns = torch.cat([*draws, draws[0].roll(1, 0), draws[0].roll(120, 0), swapped], dim=1)
    assert (columns.T.cov() - torch.eye(15, device=device)).abs().max() < 0.04
    ranks = torch.special.ndtr(draws[0].flatten()).sort().values
    assert (ranks - torch.linspace(0, 1, len(ranks), device=device)).abs().max() < 0.01


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_a_new_row_depends_on_its_key_and_the_seed_alone(device, backend, dtype):
    keys, options = keys_of(range(-300, 300)), {"init_std": 0.1, "seed": 2**64 - 5}
    expected = new_grid(3, "cpu", 5, **options)(keys).to(dtype).to(device)
    grid = new_grid(3, device, 5, capacity=2, key_dtype=torch.int16, backend=backend, **options)
    grid, keys = through_torch_save(grid.to(dtype)), keys.to(device, torch.int16)
    assert not grid(keys, insert=False).any()
    grid(keys.flip(0)[:400])
    grid.weight.data += 1
    grid.erase(keys[:500])
    torch.testing.assert_close(grid(keys)[:500], expected[:500])
    torch.testing.assert_close(grid(keys)[500:], expected[500:] + 1)


@pytest.mark.parametrize(
    "change", [{"init_std": -1}, {"init_std": math.nan}, {"seed": 2**64}], ids=str
)
def test_a_bad_start_is_named(change):
    with pytest.raises((ValueError, RuntimeError), match=f"^{next(iter(change))} must"):
        HashEmbedding(2, 3, **change)


class WholePasses(TorchDispatchMode):
    """Notes each of torch's operators that reads or writes a whole dense tensor of many rows."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **(options or {}))
        is_sparse = any(getattr(each, "is_sparse", False) for each in arguments)
        is_large = torch.is_tensor(result) and not result.is_sparse and result.numel() >= 10**5
        if is_large and not is_sparse and not operator.is_view:
            self.names.add(str(operator))
        return result


@pytest.mark.parametrize(
    "kind",
    [torch.optim.SparseAdam, lambda it: torch.optim.Adagrad(it, initial_accumulator_value=2)],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_an_eviction_resets_its_rows_alone(device, kind):
    grid, keys = (
        HashEmbedding(2, 3, capacity=10**5, sparse=True, device=device),
        keys_of(range(99), device),
    )
    optimizer, passes = kind(grid.parameters()), WholePasses()
    grid(keys).sum().backward()
    optimizer.step()
    state = [it for it in optimizer.state[grid.weight].values() if torch.is_tensor(it)][-1]
    first = state[0].clone()
    with passes:
        for key in keys[:70]:
            grid.erase(key)
        optimizer.zero_grad()
        grid(keys).sum().backward()
        optimizer.step()
    assert not passes.names and not grid.erased_at.any()
    assert (state[grid.find(keys)[0]] == first).all(dim=1).tolist() == [True] * 70 + [False] * 29
