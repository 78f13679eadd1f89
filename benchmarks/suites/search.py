"""Building and searching in one call: beside Warp on CUDA, and vesin and SciPy on the CPU."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from spatial_hash import HashGrid, radius_knn, radius_search

from ..harness import Row, load_cloud, median_ms, note_absent, tile
from ..search_inputs import floor_ms, uniform_cloud

K = 32
REAL_RADII = {"lidar_sweep": 1 / 4, "indoor_depth_frame": 1 / 64, "object_milk_carton": 1 / 128}


def optional(module: str):
    try:
        return importlib.import_module(module, __package__)
    except ImportError as error:
        return note_absent(f"{error.name}, which is not installed")


def assert_about(ours: int, theirs: int) -> None:
    """Peers round differently, so a few pairs at the radius may differ."""
    assert abs(ours - theirs) <= 2 + 1e-4 * ours, f"we found {ours} pairs, and the peer {theirs}"


def row(
    case: str, points: torch.Tensor, ours: Callable, peer: str = "", theirs: float | None = None
) -> Row:
    device = points.device.type
    return Row(
        case, len(points), median_ms(ours, device), peer, theirs, floor=floor_ms(points, *ours())
    )


def beside_warp(warp, name: str, points: torch.Tensor, radius: float) -> Iterator[Row]:
    # Warp would put every NaN in one cell and compare them all, so it gets the finite points.
    finite = points[points.isfinite().all(1)]
    grids = [warp.WarpSearch(finite, radius, dims) for dims in warp.candidate_dims(finite, radius)]

    def best(method: str, *arguments: bool) -> float:
        calls = (partial(getattr(grid, method), *arguments) for grid in grids)
        return min(median_ms(call, "cuda", budget_s=0.05) for call in calls)

    search, knn = partial(radius_search, points, radius), partial(radius_knn, points, radius, K)
    assert_about(len(search().index), len(grids[0].lists()))
    assert_about(knn().counts.sum().item(), grids[0].nearest().ge(0).sum().item())
    theirs = best("lists")
    yield row(f"radius_search, {name}", points, search, "Warp", theirs)
    yield row(f"radius_knn k={K}, {name}", points, knn, "Warp", best("nearest"))
    if name != "uniform":
        return
    measured = partial(search, return_distances=True)
    yield row(
        f"radius_search with distances, {name}", points, measured, "Warp", best("lists", True)
    )
    grid = HashGrid()
    rebuilt = lambda: grid.build(points, radius) or grid.search(radius)  # noqa: E731
    yield row(f"HashGrid build and search, {name}", points, rebuilt, "Warp", theirs)


def beside_cpu_peers(name: str, points: torch.Tensor, radius: float) -> Iterator[Row]:
    finite = points[points.isfinite().all(1)].double().numpy()
    threads, peers = torch.get_num_threads(), {}
    # Both list each pair once, which is their fastest form; we list it both ways.
    if spatial := optional("scipy.spatial"):
        tree = partial(spatial.cKDTree, finite, balanced_tree=False, compact_nodes=False)
        peers["SciPy cKDTree, half list"] = lambda: tree().query_pairs(
            radius, output_type="ndarray"
        )
    if vesin := optional("vesin"):
        lists = vesin.NeighborList(cutoff=radius, full_list=False, n_threads=threads)
        peers["vesin, half list"] = lambda: lists.compute(
            finite, np.zeros((3, 3)), False, "P", False
        )[0]
    search = partial(radius_search, points, radius)
    for peer in peers.values():
        assert_about(len(search().index), 2 * len(peer()) + len(finite))
    times = {peer: median_ms(call, "cpu") for peer, call in peers.items()}
    fastest = min(times, key=times.get, default="")
    yield row(f"radius_search, {name}", points, search, fastest, times.get(fastest))
    if threads > 2:
        torch.set_num_threads(1)
        alone = median_ms(search, "cpu")
        torch.set_num_threads(threads)
        yield row(f"radius_search, {name}", points, search, "ours on 1 thread", alone)


def hard_scenes(size: int, device: str) -> Iterator[Row]:
    """Scenes that slow a simple grid, and the dearer options, beside our own plain search."""
    points, radius = uniform_cloud(size, device)
    plain = median_ms(partial(radius_search, points, radius), device)
    outlier = points.clone()
    outlier[0] = 1e9
    plane = points * torch.tensor([0, 1, 1], device=device)
    items = torch.randint(10_000, (size,), device=device)
    cases = {
        "one outlier at 1e9": (outlier, radius, {}),
        "4 km from the origin": (points * 100 + 4000, radius * 100, {}),
        "a plane": (plane, (32 / (size * torch.pi)) ** 0.5, {}),
        "radius 1e-9": (points, 1e-9, {}),
        "10,000 batch items": (points, min(radius * 10_000 ** (1 / 3), 1.0), {"batch": items}),
        "float64": (points.double(), radius, {}),
        "separate queries": (points, radius, {"queries": torch.rand_like(points)}),
        "sorted by distance": (points, radius, {"sort": "distance"}),
    }
    for name, (cloud, reach, options) in cases.items():
        search = partial(radius_search, cloud, reach, **options)
        yield row(f"radius_search, {name}", cloud, search, "ours, uniform", plain)


def run(device: str, sizes: list[int] | None) -> Iterator[Row]:
    sizes = sizes or [10**4, 10**5, 10**6] + [10**7] * (device == "cuda")
    warp = optional("..peers.warp_grid") if device == "cuda" else None

    def compare(name: str, points: torch.Tensor, radius: float) -> Iterator[Row]:
        if device == "cpu":
            yield from beside_cpu_peers(name, points, radius)
        if warp:
            yield from beside_warp(warp, name, points, radius)
            return
        if device == "cuda":
            yield row(f"radius_search, {name}", points, partial(radius_search, points, radius))
        yield row(f"radius_knn k={K}, {name}", points, partial(radius_knn, points, radius, K))

    for size in sizes:
        yield from compare("uniform", *uniform_cloud(size, device))
    for name, radius in REAL_RADII.items():
        if (cloud := load_cloud(name)) is None:
            continue
        yield from compare(name, cloud.to(device), radius)
        # Tiled sweeps have 500 pairs a point, and Warp's arrays hold fewer than 2^31.
        limit = 10**6 if name == "lidar_sweep" else 10**7
        for size in (size for size in sizes if device == "cuda" and 10**6 <= size <= limit):
            yield from compare(f"{name} tiled", tile(cloud.to(device), size), radius)
    yield from hard_scenes(min(max(sizes), 10**6), device)
