"""Values and two derivatives, against `torch.vmap` over listed pairs."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from pair_function.reference import listed, with_two_derivatives
from spatial_hash import NeighborReduce
from support import assert_identical, deterministic, threads


def rand(*shape, device, dtype=torch.float64):
    return torch.rand(shape, dtype=dtype).to(device).requires_grad_()


def assert_agrees(function, arguments, reduce="sum", orders=2, tolerance=1e-7):
    ours = with_two_derivatives(NeighborReduce(function, reduce), arguments, orders)
    theirs = with_two_derivatives(listed(function, reduce), arguments, orders)
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)


def mixed(offset, own, kind, mass, other_kind, scale, table):
    weight = table[kind, other_kind] * torch.exp(-scale * offset.square().sum()) * mass
    return weight * (offset + own), weight.sum() + offset[0], (kind == other_kind) & (offset[0] > 0)


def scene(name, device, kinds=3):
    """The arguments of `mixed`."""
    dims, count = 2 if "plane" in name else 3, 60
    rows = 25 if "queries" in name else count
    kind = torch.randint(kinds, (count,), device=device)
    arguments = {
        "points": rand(count, dims, device=device),
        "radius": 0.3,
        "query_values": [rand(rows, dims, device=device), kind[:rows].int()],
        "values": [rand(count, device=device), kind],
        "params": [rand(device=device), rand(kinds, kinds, device=device)],
        "exclude_self": "others" in name,
    }
    if "queries" in name:
        arguments["queries"] = rand(rows, dims, device=device)
    if "radii" in name:
        arguments["radius"] = torch.rand(rows, device=device) * 0.6 - 0.1
    if "batch" in name:
        arguments["batch"] = torch.randint(2, (count,), device=device)
        if "queries" in name:
            arguments["query_batch"] = torch.randint(2, (rows,), device=device)
    if "box" in name:
        cell = 0.1 * torch.rand(2, dims, dims) + torch.tensor([0.25, 1.0, 0.8][:dims]).diag()
        # A basis that is far from reduced.
        cell[:, 1] += 3 * cell[:, 0]
        arguments["cell"] = (
            (cell if "batch" in name else cell[0]).double().to(device).requires_grad_()
        )
        arguments["pbc"] = [True, True, False][:dims]
    return arguments


@pytest.mark.parametrize(
    ("name", "reduce"),
    [
        ("self", "sum"),
        ("others batch", "mean"),
        ("queries plane", "sum"),
        ("queries batch", "max"),
        ("others", "min"),
        ("radii others", "sum"),
        ("radii queries batch", "max"),
        ("box", "sum"),
        ("box others batch", "max"),
        ("box queries batch plane", "mean"),
    ],
)
def test_every_kind_of_search(device, name, reduce):
    assert_agrees(mixed, scene(name, device), reduce)


@pytest.mark.parametrize("width", [3, 4, 8, 17])
def test_wide_values_and_many_constants(device, width):
    def function(offset, other, weights):
        return other * weights - offset[0] * other.flip(0), offset, weights[0] * 3

    points, values = rand(40, 3, device=device), [rand(40, width, device=device)]
    params = [rand(width, device=device)]
    assert_agrees(function, {"points": points, "radius": 0.5, "values": values, "params": params})


def test_a_large_table_and_deterministic_sums(device):
    arguments = scene("self", device, kinds=9)
    with deterministic():
        first, second = (with_two_derivatives(NeighborReduce(mixed), arguments) for _ in range(2))
    for ours, again in zip(first, second, strict=True):
        assert_identical(ours, again)
    torch.testing.assert_close(first, with_two_derivatives(listed(mixed), arguments))


def in_place(x, y, w, kind):
    made = torch.zeros(2, 3, dtype=x.dtype, device=x.device) + 0 * x
    made[0] = x
    made[1, :2] += y[1:] * 2
    return made.mul_(x).abs_()


# Of an offset, a vector from 0 to 1, a matrix and an integer from 0 to 2.
SPELLINGS = {
    "arithmetic": lambda x, y, w, k: (
        2 - x,
        x / (y + 1),
        1 / (y + 1),
        -x + 2 * y,
        torch.add(x, y, alpha=3),
        (x * 9) % 0.7,
    ),
    "powers": lambda x, y, w, k: (
        x**2,
        x**5,
        (y + 1) ** -3,
        (y + 1) ** 1.5,
        2**x,
        (y + 1).pow(x),
        (y + 1) ** -0.5,
        x**0,
    ),
    "functions": lambda x, y, w, k: (
        *(
            x.exp(),
            x.sin(),
            x.cos(),
            x.acos(),
            x.tanh(),
            x.sigmoid(),
            x.erf(),
            torch.special.erfc(x),
        ),
        *(
            (y + 1).log(),
            (y + 1).sqrt(),
            (y + 1).rsqrt(),
            torch.atan2(x, y + 0.1),
            x.expm1(),
            y.log1p(),
        ),
        *(F.silu(x), F.softplus(100 * x), F.softplus(x, 3, 0.3)),
    ),
    # Each point is its own neighbour, so `x` meets 0.
    "kinks": lambda x, y, w, k: (
        *(
            x.abs(),
            x.sign() * y,
            x.relu(),
            (9 * x).floor() * y,
            x.clamp(0, 0.1),
            x.clamp(min=-x, max=y),
        ),
        *(
            x.clamp_max(0),
            torch.maximum(x, -x),
            x.minimum(2 * x),
            torch.max(x, y),
            x.amax(),
            x.min(),
        ),
    ),
    "logic": lambda x, y, w, k: (
        *(torch.where((x > 0) & ~(y <= 0.5) | (x == 0), x, y), torch.where(x != 0, 1.5, y)),
        *(
            x.masked_fill(torch.logical_xor(x >= 0, y < 0.3), 2),
            (x > 0.1).any(),
            (y > 0.1).all(0) * x,
        ),
    ),
    "reductions": lambda x, y, w, k: (
        *((w * x).sum(1), (w * x).mean(-2, keepdim=True), (w * x).amax(dim=(0, 1)), x.prod()),
        *(
            (x + y).norm(),
            torch.linalg.norm(w * y, dim=0),
            (x + y).norm(p=1),
            torch.linalg.vector_norm(y, math.inf),
        ),
    ),
    "products": lambda x, y, w, k: (
        *(x @ y, x.dot(y), w @ x, x @ w.T, w.mT @ w, torch.outer(x, y), torch.linalg.cross(x, y)),
        *(
            F.linear(x, w, y),
            F.linear(x[None], w),
            torch.einsum("i,ij->j", x, w),
            x.cross(y, dim=0),
        ),
    ),
    "shapes": lambda x, y, w, k: (
        *(
            torch.stack([x, y], 1).reshape(6),
            torch.cat([x, y[1:], k[None]]),
            x[:, None] * y,
            x[[2, 0]],
        ),
        *(
            w.flatten()[::2],
            x.unsqueeze(0).T,
            x.flip(0),
            w[..., 1],
            *x.unbind(),
            torch.zeros_like(x),
        ),
        x * torch.tensor([1.0, 2, 3], device=x.device) + torch.eye(3, device=x.device) * len(x),
    ),
    "indexing": lambda x, y, w, k: (
        *(
            w[k],
            w[:, k],
            w[k][2 - k],
            w[..., k],
            w.T[k, 1],
            w[torch.stack([k, k * 0])],
            x[k],
            w.exp()[k, k],
        ),
        torch.tensor([3.0, 5, 7], device=x.device)[k],
    ),
    "integers": lambda x, y, w, k: (
        *(
            k * x,
            k / 2,
            (k - 1) // 2,
            (k - 2) % 2,
            k**2,
            (k + (1 << 40)) == (1 << 40),
            (x * 20).long(),
        ),
        *(
            (k * 200).to(torch.uint8),
            k.clamp(max=1),
            (k & 1) | 4,
            x.float().double(),
            x.detach() * x,
        ),
    ),
    "promotion": lambda x, y, w, k: (
        k / 10 <= 0.1,
        k * 0.1 == 0.1,
        2**k,
        (-1) ** (k - 2),
        (k * 100).byte() % 7,
        x.lerp(y, y),
    ),
    "constants": lambda x, y, w, k: (
        torch.ones(3, 3, dtype=x.dtype, device=x.device).fill_diagonal_(0) @ x,
        torch.linalg.vecdot(x, y),
        w.diag(),
    ),
    "in place": in_place,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_what_a_function_may_use(device, name):
    def function(x, y, k, w):
        return SPELLINGS[name](x, y, w, k)

    values = [rand(40, 3, device=device), torch.randint(3, (40,), device=device)]
    arguments = {"points": rand(40, 3, device=device), "radius": 0.3, "values": values}
    assert_agrees(function, arguments | {"params": [rand(3, 3, device=device)]}, tolerance=1e-5)


STEPS = [
    *[torch.add, torch.sub, torch.mul, torch.maximum, torch.atan2],
    lambda a, b: a / (1 + b * b),
    lambda a, b: torch.where(a > b, a.sin(), b.tanh()),
    lambda a, b: (a * b).sum() + a.roll(1),
    lambda a, b: F.softplus(a) * b.sigmoid(),
    lambda a, b: (a.square().sum() + 0.1).rsqrt() * b,
]


@pytest.mark.parametrize("seed", range(4))
def test_random_functions(device, seed):
    def function(*given):
        chance, made = random.Random(seed), list(given)
        for _ in range(12):
            made.append(chance.choice(STEPS)(made[-1], chance.choice(made[:-1])))
        return made[-1]

    arguments = {name: [rand(50, 3, device=device)] for name in ("values", "query_values")}
    arguments |= {"points": rand(50, 3, device=device), "params": [rand(3, device=device)]}
    assert_agrees(function, arguments | {"radius": 0.3, "exclude_self": True})


@pytest.mark.parametrize("reduce", ["sum", "max"])
def test_a_long_function(device, reduce):
    def long(offset, own, kind, mass, other_kind, scale, table):
        vector, number, flag = mixed(offset, own, kind, mass, other_kind, scale, table)
        for _ in range(5):
            number = (
                number
                + (vector[:, None] * torch.arange(100, device=offset.device) / 100 * number)
                .sin()
                .mean()
            )
        return vector, number, flag

    assert_agrees(long, scene("box others", device, kinds=9), reduce)


def poly6(offset, mass, h):
    return mass * (h * h - offset.square().sum()) ** 3 / h**6


@pytest.mark.parametrize("count", [0, 1, 700])
def test_float32_long_rows_and_points_that_are_not_finite(device, count):
    points = torch.rand(count, 3, device=device)
    points[5::50] = math.nan
    points, h = points.requires_grad_(), torch.tensor(0.6, device=device, requires_grad=True)
    arguments = {
        "points": points,
        "radius": 0.6,
        "values": [rand(count, device=device, dtype=torch.float32)],
        "params": [h],
    }
    if count == 0:
        NeighborReduce(poly6)(**arguments).sum().backward()
        assert h.grad == 0 and points.grad.shape == (0, 3)
    else:
        assert_agrees(poly6, arguments, "mean", orders=1, tolerance=1e-3)


def test_half_and_strided_inputs(device):
    points, mass = (
        torch.rand(3, 80, device=device).half().T,
        torch.rand(160, device=device).half()[::2],
    )
    h, density = mass.new_tensor(0.25), NeighborReduce(poly6)
    expected = density(points.float().contiguous(), 0.25, values=[mass.float()], params=[h.float()])
    assert torch.equal(density(points, 0.25, values=[mass], params=[h]), expected)


def test_both_derivatives_of_a_norm_are_zero_at_zero(device):
    points = torch.ones(3, 2, device=device, requires_grad=True)
    for found in with_two_derivatives(
        NeighborReduce(lambda x: x.norm()), {"points": points, "radius": 1}
    ):
        assert not found[0].any()


def test_nan_wins_an_extreme_and_an_empty_row_is_zero(device):
    points = torch.tensor([[0.0], [0.1], [0.2], [5.0]], device=device)
    values = [torch.tensor([-1, math.nan, -3, -4], device=device)]
    found = NeighborReduce(lambda x, v: v, "max")(points, 0.15, values=values, exclude_self=True)
    assert found.nan_to_num(9).tolist() == [9, -1, 9, 0]


def test_any_number_of_threads():
    points, h = (
        rand(5000, 3, device="cpu", dtype=torch.float32),
        torch.tensor(0.1, requires_grad=True),
    )
    arguments = {"points": points, "radius": 0.1, "values": [torch.rand(5000)], "params": [h]}
    found = []
    for count in (1, 3):
        with threads(count):
            found.append(sum(with_two_derivatives(NeighborReduce(poly6), arguments), []))  # noqa: RUF017
    assert_identical(*found)


def test_lennard_jones_agrees_with_ase(device):
    ase, lj = pytest.importorskip("ase"), pytest.importorskip("ase.calculators.lj")

    def energy(offset):
        sixth, at_cutoff = offset.square().sum() ** -3, 2.5**-6
        return 2 * (sixth * sixth - sixth - at_cutoff * at_cutoff + at_cutoff)

    basis = np.array([[3.3, 0, 0], [0.4, 3.4, 0], [0.2, -0.3, 3.5]])
    sites = np.indices((3, 3, 3)).reshape(3, -1).T / 3 + 0.04 * torch.rand(27, 3).numpy()
    atoms = ase.Atoms(
        "Ar27", sites @ basis, cell=basis, pbc=True, calculator=lj.LennardJones(rc=2.5)
    )
    strain = torch.eye(3, dtype=torch.float64, device=device, requires_grad=True)
    positions = torch.tensor(atoms.positions, device=device, requires_grad=True)
    cell = torch.tensor(basis, device=device) @ strain
    total = NeighborReduce(energy)(positions @ strain, 2.5, cell=cell, exclude_self=True).sum()
    slopes, virial = torch.autograd.grad(total, [positions, strain])
    np.testing.assert_allclose(total.item(), atoms.get_potential_energy())
    np.testing.assert_allclose(-slopes.cpu(), atoms.get_forces(), atol=1e-9)
    np.testing.assert_allclose(
        virial.cpu() / atoms.get_volume(), atoms.get_stress(voigt=False), atol=1e-9
    )
