"""Nearest neighbours and capped searches, with the build included."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from spatial_hash import knn, radius_knn, radius_search
from spatial_hash.compat import pytorch3d, torch_cluster

from ..harness import Row, is_h100, load_cloud, median_ms, peak_mib, tile
from ..search_inputs import uniform_cloud
from .search import REAL_RADII, optional

SCANS = {"LiDAR": "lidar_sweep", "depth": "indoor_depth_frame"}
# Milliseconds on an H100: the least of jz-tree, cuBQL, and cuBQL's tree with a tuned query.
RECORDED = {
    ("uniform", 10**5, "self", 16): 0.81,
    ("uniform", 10**6, "self", 4): 1.45,
    ("uniform", 10**6, "self", 16): 2.42,
    ("uniform", 10**6, "self", 32): 5.13,
    ("uniform", 10**6, "apart", 1): 1.36,
    ("LiDAR", 10**6, "self", 4): 1.31,
    ("LiDAR", 10**6, "self", 16): 1.81,
    ("LiDAR", 10**6, "apart", 1): 3.00,
    ("depth", 10**6, "self", 16): 1.84,
}


def cloud_and_queries(name: str, size: int, whose: str, device: str):
    """Queries apart are other uniform points, or a scan's with noise of its search radius."""
    if name == "uniform":
        points, others = torch.rand(2, size, 3, device=device)
    elif (scan := load_cloud(SCANS[name])) is None:
        return None, None
    else:
        points = tile(scan[scan.isfinite().all(1)].to(device), size)
        others = points + REAL_RADII[SCANS[name]] * torch.randn_like(points)
    return points, others if whose == "apart" else None


def beside_recorded(device: str) -> Iterator[Row]:
    for (name, size, whose, k), theirs in RECORDED.items():
        points, queries = cloud_and_queries(name, size, whose, device)
        if points is not None:
            ours = median_ms(partial(knn, points, k, queries), device)
            peer = ("best GPU tree, recorded", theirs) if is_h100(device) else ()
            yield Row(f"knn k={k}, {name}, {whose}", size, ours, *peer)


def beside_cpu_trees(size: int) -> Iterator[Row]:
    threads, peers = torch.get_num_threads(), {}
    if spatial := optional("scipy.spatial"):
        tree = partial(spatial.cKDTree, balanced_tree=False, compact_nodes=False)
        peers["SciPy"] = lambda points, queries, k: tree(points).query(queries, k, workers=threads)
    if kdtree := optional("pykdtree.kdtree"):
        peers["pykdtree"] = lambda points, queries, k: kdtree.KDTree(points).query(queries, k)
    for name in ["uniform", *SCANS]:
        for whose, k in [("self", 1), ("apart", 1), ("self", 16)]:
            points, queries = cloud_and_queries(name, size, whose, "cpu")
            if points is None:
                continue
            arrays = points.numpy(), (points if queries is None else queries).numpy()
            for call in peers.values():
                distances = knn(points, k, queries).distances.flatten()
                np.testing.assert_allclose(distances, call(*arrays, k)[0].ravel(), rtol=1e-5)
            times = {it: median_ms(partial(call, *arrays, k), "cpu") for it, call in peers.items()}
            ours = median_ms(partial(knn, points, k, queries), "cpu")
            peer = " or ".join(peers)
            yield Row(
                f"knn k={k}, {name}, {whose}", size, ours, peer, min(times.values(), default=None)
            )


def own_radii(size: int, device: str) -> Iterator[Row]:
    points, radius = uniform_cloud(size, device)
    radii = radius * (0.5 + torch.rand(size, device=device))
    case, ours = "radius_search, a radius for each query", partial(radius_search, points, radii)
    peer, theirs = "ours, one radius", partial(radius_search, points, radius)
    if device == "cuda":
        both = partial(radius_search, points, radii / 2, point_radii=radii / 2)
        yield Row(
            case + " and point", size, median_ms(both, device), peer, median_ms(theirs, device)
        )
    elif spatial := optional("scipy.spatial"):
        peer, options = "SciPy", {"workers": torch.get_num_threads(), "return_sorted": False}
        tree = partial(spatial.cKDTree, points, balanced_tree=False, compact_nodes=False)
        theirs = lambda: tree().query_ball_point(points, radii, **options)  # noqa: E731
    yield Row(case, size, median_ms(ours, device), peer, median_ms(theirs, device))


def small_clouds(device: str) -> Iterator[Row]:
    clouds = torch.rand(32, 1024, 3, device=device, requires_grad=True)
    batch = torch.arange(32, device=device).repeat_interleave(1024)
    ours = lambda clouds: knn(clouds.flatten(0, 1), 20, batch=batch).distances  # noqa: E731
    theirs = lambda clouds: torch.cdist(clouds, clouds).topk(20, largest=False).values  # noqa: E731
    for case, run in [
        ("", lambda call: call(clouds.detach())),
        (", with backward", lambda call: torch.autograd.grad(call(clouds).sum(), clouds)),
    ]:
        times = [median_ms(partial(run, call), device) for call in (ours, theirs)]
        yield Row(f"knn k=20, 32 clouds{case}", 32 * 1024, times[0], "cdist and topk", times[1])


def ball_queries(device: str) -> Iterator[Row]:
    small, large = (torch.rand(*shape, 3, device=device) for shape in [(32, 1024), (1, 10**5)])
    # With the milliseconds on an H100 of a kernel that scans each cloud until it has K.
    cases = [
        ("32 clouds", small[:, :512], small, 0.2, 0.17),
        ("half the cloud", large, large, 0.5, 0.19),
    ]
    if (scan := load_cloud("lidar_sweep")) is not None:
        scans = torch.stack([scan[torch.randperm(len(scan))[:16384]] for _ in range(4)]).to(device)
        cases.append(("4 scans", scans[:, :4096], scans, 0.5, 2.0))
    for name, queries, points, radius, theirs in cases:
        search = partial(
            pytorch3d.ball_query, queries.clone(), points, K=32, radius=radius, return_nn=False
        )
        peer = ("a plain scan, recorded", theirs) if is_h100(device) else ()
        yield Row(
            f"ball_query K=32, {name}", points[..., 0].numel(), median_ms(search, device), *peer
        )


def hard_scenes(size: int, device: str) -> Iterator[Row]:
    points = torch.rand(size, 3, device=device)
    is_third = torch.rand(size, 1, device=device) < 1 / 3
    outlier = points.clone()
    outlier[0] = 1e9
    # The largest has a fifth of the points, and the smallest a few.
    items = (10_000 * torch.rand(size, device=device) ** 6).long()
    plain = median_ms(partial(knn, points, 16), device)
    for name, cloud, options in [
        ("a third at the origin", points.where(~is_third, 0), {}),
        ("a third within 1e-6 of it", points.where(~is_third, points * 1e-6), {}),
        ("one outlier at 1e9", outlier, {}),
        ("a plane", points * torch.tensor([0, 1, 1], device=device), {}),
        ("a line", points[:, :1].expand(-1, 3).contiguous(), {}),
        ("queries far outside", points, {"queries": 100 * torch.randn_like(points)}),
        ("10,000 uneven items", points, {"batch": items}),
        ("float64", points.double(), {}),
    ]:
        ours = median_ms(partial(knn, cloud, 16, **options), device)
        yield Row(f"knn k=16, {name}", size, ours, "ours, uniform", plain)

    few = points[: size // 10]
    short, long = (median_ms(partial(knn, few, k), device) for k in (32, 1024))
    yield Row("knn k=1,024", len(few), long, "32 times ours at k=32", 32 * short)
    memory = peak_mib(partial(knn, points, 1), device) * 2**20 / size - 13
    yield Row("knn, beyond its results", size, memory, unit="B a point")


def capped(size: int, device: str) -> Iterator[Row]:
    points, radius = uniform_cloud(size, device)
    crowded = points.where(torch.rand(size, 1, device=device) > 1 / 3, 0)
    for name, search in [
        ("radius_knn k=32", partial(radius_knn, k=32)),
        ('radius_knn k=32, keep="first"', partial(radius_knn, k=32, keep="first")),
        ("radius_graph, cap 32", torch_cluster.radius_graph),
    ]:
        plain = median_ms(partial(search, points, radius), device)
        for case, cloud, reach in [
            ("a third at the origin", crowded, radius),
            ("4 times the radius", points, 4 * radius),
            ("the whole cloud", points, 2.0),
        ]:
            ours = median_ms(partial(search, cloud, reach), device)
            yield Row(f"{name}, {case}", size, ours, "ours, 32 in a ball", plain)
    memory = [
        peak_mib(
            partial(torch_cluster.radius_graph, points, radius / 2, max_num_neighbors=cap), device
        )
        for cap in (256, 257)
    ]
    yield Row("radius_graph, cap 256", size, memory[0], "ours, cap 257", memory[1], "MiB")


def run(device: str, sizes: list[int] | None) -> Iterator[Row]:
    torch.manual_seed(0)
    sizes = sizes or [10**5, 10**6]
    if device == "cuda":
        yield from beside_recorded(device)
    for size in sizes:
        if device == "cpu":
            yield from beside_cpu_trees(size)
        yield from own_radii(size, device)
    yield from small_clouds(device)
    yield from ball_queries(device)
    yield from hard_scenes(max(sizes), device)
    yield from capped(max(sizes), device)
