"""`NeighborReduce`, with the build included: beside Warp, and a list with torch's indexing."""

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from spatial_hash import NeighborReduce, edge_index, radius_search

from ..harness import Row, median_ms, peak_mib
from .search import optional


def sph(offset: Tensor, radius: Tensor) -> Tensor:
    return (radius * radius - offset.square().sum(-1)) ** 3


def lennard_jones(offset: Tensor, depth: Tensor) -> Tensor:
    inverse = 1 / offset.square().sum(-1, keepdim=True)
    sixth = inverse**3
    return 24 * depth * inverse * sixth * (1 - 2 * sixth) * offset


def lattice(size: int, neighbors: int, device: str) -> tuple[Tensor, float]:
    """Jittered and shuffled, with the radius that holds that many."""
    side = math.ceil(size ** (1 / 3) - 1e-6)
    sites = torch.cartesian_prod(*[torch.arange(side, device=device)] * 3)[:size]
    points = (sites + 0.4 * torch.rand(size, 3, device=device))[torch.randperm(size, device=device)]
    return points, ((neighbors + 1) * 3 / (4 * math.pi)) ** (1 / 3)


def with_a_list(function, points: Tensor, radius: float, params: list[Tensor], **options) -> Tensor:
    j, i = edge_index(radius_search(points.detach(), radius, **options))
    terms = function(points.index_select(0, j) - points.index_select(0, i), *params)
    return terms.new_zeros(len(points), *terms.shape[1:]).index_add(0, i, terms)


def assert_near(ours: Tensor, theirs: Tensor) -> None:
    assert (ours - theirs).norm() <= 1e-3 * theirs.norm(), "the peer's answer differs"


def compare(name: str, size: int, neighbors: int, device: str) -> Iterator[Row]:
    points, radius = lattice(size, neighbors, device)
    function, case = sph if name == "SPH" else lennard_jones, f"{name}, {neighbors} neighbours"
    param = torch.tensor(radius if name == "SPH" else 1.0, device=device)
    ours, listed = (
        partial(call, radius=radius, exclude_self=True)
        for call in (NeighborReduce(function), partial(with_a_list, function))
    )
    moving, learned = points.clone().requires_grad_(), param.clone().requires_grad_()
    forward = partial(ours, points, params=[param])
    upstream = torch.rand_like(forward())

    def step(call=ours) -> Tensor:
        return torch.autograd.grad(call(moving, params=[param]), moving, upstream)[0]

    def loss_on_forces(call) -> Tensor:
        (forces,) = torch.autograd.grad(
            call(moving, params=[learned]), moving, upstream, create_graph=True
        )
        return torch.autograd.grad(forces.square().sum(), learned)[0]

    alone, both = median_ms(forward, device), median_ms(step, device)
    yield Row(
        case,
        size,
        alone,
        "radius_search",
        median_ms(partial(radius_search, points, radius), device),
    )
    yield Row(f"{case}, with backward", size, both, "no gradient", alone)
    assert_near(step(), step(listed))
    times = [median_ms(partial(loss_on_forces, call), device) for call in (ours, listed)]
    yield Row(f"{case}, a loss on forces", size, times[0], "a list, torch's indexing", times[1])
    if device == "cuda" and (warp := optional("..peers.warp_sums")):
        dims = optional("..peers.warp_grid").candidate_dims(points, radius)
        peers = [warp.WarpSum(name, points, radius, each) for each in dims]
        assert_near(forward(), peers[0].forward())
        assert_near(step(), peers[0].step(upstream))
        yield Row(
            case,
            size,
            alone,
            "Warp",
            min(median_ms(it.forward, device, budget_s=0.05) for it in peers),
        )
        theirs = min(median_ms(partial(it.step, upstream), device, budget_s=0.05) for it in peers)
        yield Row(f"{case}, with backward", size, both, "Warp's tape", theirs)


def largest(size: int, device: str) -> Iterator[Row]:
    points, radius = lattice(size, 500, device)
    module, depth = NeighborReduce(lennard_jones), torch.ones((), device=device)
    upstream, moving = torch.rand_like(points), points.requires_grad_()

    def step() -> object:
        return torch.autograd.grad(
            module(moving, radius, params=[depth], exclude_self=True), moving, upstream
        )

    case = "LJ, 500 neighbours, with backward"
    yield Row(case, size, median_ms(step, device))
    yield Row(
        f"{case}, beyond its results",
        size,
        peak_mib(step, device) * 2**20 / size - 24,
        unit="B a point",
    )


def run(device: str, sizes: list[int] | None) -> Iterator[Row]:
    for size in sizes or [10**4, 10**6 if device == "cuda" else 200_000]:
        for name in ("SPH", "LJ"):
            for neighbors in (30, 94):
                yield from compare(name, size, neighbors, device)
    if not sizes:
        yield from largest(10**7 if device == "cuda" else 200_000, device)
