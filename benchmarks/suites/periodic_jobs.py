"""Sorted lists, matrices, small systems, counts and clusters, and what could stall a walk."""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from spatial_hash import (
    HashGrid,
    dbscan,
    neighbor_list,
    neighbor_matrix,
    radius_count,
    radius_search,
)
from spatial_hash.compat import torch_cluster

from ..harness import Row, load_cloud, median_ms, note_absent
from ..search_inputs import uniform_cloud
from ..training_inputs import RADII, clouds
from .periodic import CUTOFF, tiled

MIN_POINTS = 10
# Its time for such a batch on an H100, in a CUDA graph and with no vectors.
NVALCHEMI_MS = 0.083


def sorted_rows(positions: Tensor, cell: Tensor) -> Iterator[Row]:
    size, device = len(positions), positions.device.type
    listing = partial(neighbor_list, positions, CUTOFF, cell)
    unsorted = median_ms(listing, device, budget_s=1)
    for case, call in [
        ('neighbor_list, sort="i"', partial(listing, sort="i")),
        ('neighbor_list, sort="distance"', partial(listing, sort="distance")),
        ("neighbor_matrix, k = 32", partial(neighbor_matrix, positions, CUTOFF, 32, cell)),
    ]:
        yield Row(
            f"{case}, water", size, median_ms(call, device, budget_s=1), "unsorted list", unsorted
        )


def small_systems(device: str) -> tuple[Tensor, Tensor, Tensor]:
    """256 skewed cells of about 8.5 Å, with 40 to 60 atoms each."""
    cells = 8.5 * torch.eye(3) + (2 * torch.rand(256, 3, 3) - 1)
    batch = torch.repeat_interleave(torch.randint(40, 61, (256,)))
    positions = (torch.rand(len(batch), 1, 3) @ cells[batch])[:, 0]
    return positions.to(device), cells.to(device), batch.to(device)


def small_system_rows(device: str) -> Iterator[Row]:
    positions, cells, batch = small_systems(device)
    listing = partial(neighbor_list, positions, CUTOFF, cells, batch=batch)
    yield Row("neighbor_list, 256 small cells", len(batch), median_ms(listing, device))
    if device == "cuda":
        length, graph = int(listing().count), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            listing(max_pairs=length)
        replay, case = median_ms(graph.replay, device), "neighbor_list, 256 small cells, graph"
        yield Row(case, len(batch), replay, "nvalchemi, recorded", NVALCHEMI_MS)


def count_rows(name: str, points: Tensor, radius: float) -> Iterator[Row]:
    size, device = len(points), points.device.type
    count, search = (partial(call, points, radius) for call in (radius_count, radius_search))
    assert torch.equal(count().long(), search().row_splits.diff())
    counting, searching = (median_ms(call, device, budget_s=1) for call in (count, search))
    yield Row(f"radius_count, {name}", size, counting, "radius_search", searching)
    clustering = median_ms(partial(dbscan, points, radius, MIN_POINTS), device)
    yield Row(f"dbscan, {name}", size, clustering, "radius_count", counting)


def beside_scikit_learn() -> Iterator[Row]:
    if not importlib.util.find_spec("sklearn"):
        return note_absent("scikit-learn, which is not installed")
    from sklearn.cluster import DBSCAN

    for name, radius in RADII.items():
        if (cloud := load_cloud(name)) is None:
            continue
        cloud = cloud[cloud.isfinite().all(dim=1) & cloud.any(dim=1)]
        peer = DBSCAN(
            radius, min_samples=MIN_POINTS, algorithm="kd_tree", n_jobs=torch.get_num_threads()
        )
        ours, theirs = (
            partial(dbscan, cloud, radius, MIN_POINTS),
            partial(peer.fit_predict, cloud.numpy()),
        )
        assert torch.equal(
            dbscan(cloud.double(), radius, MIN_POINTS).long(), torch.from_numpy(theirs())
        )
        times = median_ms(ours, "cpu"), median_ms(theirs, "cpu")
        yield Row(f"dbscan, {name}", len(cloud), times[0], "scikit-learn", times[1])


def per_pair(case: str, size: int, device: str, hard: Callable, usual: Callable) -> Row:
    """Each call gives a tensor with a column for each pair."""
    ours, theirs = (1e9 * median_ms(call, device) / call().shape[-1] for call in (hard, usual))
    return Row(case, size, ours, "the usual pair", theirs, "ps")


def stall_rows(size: int, device: str) -> Iterator[Row]:
    points, radius = uniform_cloud(size, device)
    for case, search in [
        ("unsorted", lambda *given: radius_search(*given).index),
        ("sorted", lambda *given: radius_search(*given, sort="distance").index),
        ("drop-in", lambda x, r, y: torch_cluster.radius(x, y, r, max_num_neighbors=None)),
    ]:
        hard, usual = (
            partial(search, points, 2.0, points[:8]),
            partial(search, points, radius, points),
        )
        yield per_pair(f"8 queries that find all, {case}", size, device, hard, usual)

    # The last atom is alone in a cell that has 97³ images within the cutoff.
    cells = torch.stack([torch.eye(3), torch.eye(3) * radius / 47.5]).to(device)
    batch = torch.zeros(size, dtype=torch.int64, device=device)
    tiny = torch.cat([batch[1:], batch[:1] + 1])
    hard, usual = (
        lambda it=it: neighbor_list(points, radius, cells, batch=it).i for it in (tiny, batch)
    )
    yield per_pair("a tiny cell beside a large one", size, device, hard, usual)

    grids = HashGrid(), HashGrid()
    grids[0].build(points.half(), radius, batch.int())
    grids[1].build(points.half().float(), radius, batch)
    hard, usual = (lambda it=it: it.search(radius, points[:8], batch[:8]).index for it in grids)
    yield per_pair("8 queries, grid of half points and int32 items", size, device, hard, usual)


def run(device: str, sizes: list[int] | None) -> Iterator[Row]:
    box, box_cell = load_cloud("water_box"), load_cloud("water_box.cell")
    yield from small_system_rows(device)
    for size in sizes or [10**5, 10**6]:
        if box is not None and box_cell is not None and (device == "cuda" or size < 10**6):
            yield from sorted_rows(*(it.float().to(device) for it in tiled(box, box_cell, size)))
        for name, points, radius in clouds(size, device):
            yield from count_rows(name, points, radius)
    yield from stall_rows(max(sizes or [10**6 if device == "cuda" else 10**5]), device)
    if device == "cpu":
        yield from beside_scikit_learn()
