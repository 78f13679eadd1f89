"""A radius for each query, and for each point."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from neighbor_reference import brute_force, by_index, within_radius
from search.scenes import SCENES, scene
from spatial_hash import radius_count, radius_knn, radius_search
from support import assert_identical, needs_torchscript


def radii_of(count, device):
    """On the lattice's own distances, with some of every special value."""
    usual = torch.randint(4, (count,)) / 8
    special = torch.tensor([0, -0.0, -0.125, math.inf, -math.inf, math.nan, 1e30])
    return usual.where(torch.rand(count) < 0.9, special[torch.randint(7, (count,))]).to(device)


@given(
    name=st.sampled_from(list(SCENES)),
    count=st.sampled_from([0, 2, 33, 400, 1100]),
    dims=st.integers(1, 3),
    sort=st.sampled_from([None, "distance"]),
    inclusive=st.booleans(),
    seed=st.integers(0, 999),
)
@pytest.mark.parametrize(
    ("dtype", "metric", "batched"),
    [(torch.float32, "L2", False), (torch.float64, "L1", True)],
    ids=str,
)
def test_lists_equal_brute_force(
    device, dtype, metric, batched, name, count, dims, sort, inclusive, seed
):
    torch.manual_seed(seed)
    points, rows = scene(name, count, device, dims, dtype), 50 if seed % 2 else count
    options = {"metric": metric, "inclusive": inclusive, "exclude_self": seed % 4 == 0}
    if batched:
        options["batch"] = torch.randint(3, (count,), device=device)
    if seed % 2:
        options["queries"] = scene(name, rows, device, dims, dtype)
        options["query_batch"] = torch.randint(4, (rows,), device=device) if batched else None
    radius = [radii_of(rows, device), radii_of(rows, device), 0, 0.125][seed // 4 % 4]
    if seed // 4 % 4:
        options["point_radii"] = radii_of(count, device)
    expected = brute_force(points, radius, sort=sort or "index", **options)
    found = radius_search(points, radius, return_distances=True, sort=sort, **options)
    found = (found.index.long(), *found[1:]) if sort else by_index(*found)
    assert_identical([each.cpu() for each in found], expected)
    if "point_radii" not in options:
        assert radius_count(points, radius, **options).tolist() == expected[1].diff().tolist()


@pytest.mark.parametrize("rows", [3, 17_000])
def test_a_large_cloud_with_a_few_large_radii(device, rows):
    points, queries = scene("far outliers", 40_000, device), scene("uniform", rows, device)
    radius, own = torch.full((rows,), 0.01, device=device), torch.zeros(40_000, device=device)
    radius[:2], own[::10_000] = torch.tensor([math.inf, 0.6]), 0.7
    index, splits, _ = radius_search(points, radius, queries, sort="index", point_radii=own)
    _, within = within_radius(points, radius, queries, point_radii=own, rows=slice(40))
    assert splits.diff()[:40].tolist() == within.sum(1).tolist()
    assert index[: within.sum()].tolist() == within.nonzero()[:, 1].tolist()


def test_radii_of_any_dtype_and_strides_get_no_gradient(device):
    points = (4 * torch.rand(50, 3, device=device)).requires_grad_()
    expected = radius_search(points, 2, return_distances=True, sort="index")
    ones = torch.ones(100, device=device)
    tracked = ones[:50].clone().requires_grad_()
    for radii in (ones[::2], ones[:1].expand(50), ones[:50].long(), ones[:50].half(), tracked):
        found = radius_search(points, radii, return_distances=True, sort="index", point_radii=radii)
        assert_identical(found, expected)
    found.distances.sum().backward()
    assert tracked.grad is None
    torch.testing.assert_close([points.grad], torch.autograd.grad(expected.distances.sum(), points))


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_a_tensor_of_one_element_is_a_number(device, shape):
    points = torch.rand(40, 3, device=device)
    assert_identical(radius_search(points, torch.full(shape, 0.25)), radius_search(points, 0.25))
    with pytest.raises(RuntimeError, match="radius must be positive"):
        radius_knn(points, torch.zeros(shape), 2, points[:2])
    compiled = torch.compile(lambda x, r: radius_knn(x * 1, r, 2).index, backend="eager")
    for radius in (0.25, 0.125):
        assert torch.equal(
            compiled(points, torch.full(shape, radius)), radius_knn(points, radius, 2).index
        )


def test_one_query_has_its_own_radius_too(device):
    points = torch.rand(40, 3, device=device)
    for radius, count in [(0, 1), (math.inf, 40), (math.nan, 0)]:
        assert radius_count(points, points.new_tensor([radius]), points[:1]).tolist() == [count]


def every_kind(points: torch.Tensor, radii: torch.Tensor):
    return (
        radius_search(points, radii, sort="index", point_radii=radii).index,
        radius_search(points, 0, sort="index", point_radii=radii).index,
        radius_knn(points, radii, 3).index,
        radius_knn(points, 1, 3).index,
        radius_knn(points, math.inf, 3).index,
        radius_count(points, radii),
    )


@pytest.mark.parametrize("scripted", [False, pytest.param(True, marks=needs_torchscript)])
def test_scripts_and_whole_graphs(device, scripted):
    if scripted:
        prepared = torch.jit.script(every_kind)
    else:
        prepared = torch.compile(every_kind, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (60, 90, 1):
        given = torch.rand(count, 3, device=device), torch.rand(count, device=device) / 4
        assert_identical(prepared(*given), every_kind(*given))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"radius": torch.ones(4)}, r"radius must have shape \[5\], one for each query, got \[4\]"),
        ({"radius": torch.ones(5, 1)}, "radius must have shape"),
        (
            {"radius": torch.ones(5, dtype=torch.bool)},
            "radius must be floats or integers, got bool",
        ),
        ({"radius": [1.0] * 5}, "radius must be a float, an int or a torch.Tensor, got list"),
        ({"point_radii": torch.ones(1)}, r"point_radii must have shape \[5\], one for each point"),
        ({"point_radii": 0.5}, "point_radii must be a torch.Tensor or None"),
        ({"radius": -1, "point_radii": torch.ones(5)}, "radius must be finite and not negative"),
        ({"radius": 0}, "radius must be positive and finite"),
    ],
)
def test_bad_radii_are_named(device, change, message):
    arguments = {"points": torch.zeros(5, 3), "radius": 1.0} | change
    moved = {name: it.to(device) if torch.is_tensor(it) else it for name, it in arguments.items()}
    with pytest.raises(RuntimeError, match=message):
        radius_search(**moved)


def test_a_periodic_count_takes_one_radius(device):
    points = torch.rand(5, 3, device=device)
    with pytest.raises(RuntimeError, match="radius must be a number with a cell"):
        radius_count(points, points[:, 0], cell=torch.eye(3, device=device))


def test_radii_on_another_device(cuda):
    with pytest.raises(RuntimeError, match="radius must be on"):
        radius_search(torch.rand(5, 3, device=cuda), torch.ones(5))
