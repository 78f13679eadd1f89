"""Searches with their backward pass, beside the search alone and gradients by torch's indexing."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from spatial_hash import edge_index, neighbor_list, radius_knn, radius_search

from ..harness import Row, load_cloud, median_ms, peak_mib
from ..training_inputs import clouds, deterministic, training_step
from .periodic import CUTOFF, tiled

Forward = Callable[..., Tensor]
# With more pairs, torch's indexing takes many seconds on a CPU.
MOST_INDEXED_ON_CPU = 10**5


def distances_by_indexing(points: Tensor, radius: float) -> Tensor:
    j, i = edge_index(radius_search(points.detach(), radius))
    return (points.index_select(0, j) - points.index_select(0, i)).norm(dim=1)


def nearest_by_indexing(points: Tensor, radius: float) -> Tensor:
    index = radius_knn(points.detach(), radius, 32).index
    neighbors = points.index_select(0, index.clamp(min=0).flatten()).view(-1, 32, 3)
    return (neighbors - points[:, None]).norm(dim=2).masked_fill(index < 0, torch.inf)


def vectors_by_indexing(positions: Tensor, cell: Tensor, cutoff: float) -> Tensor:
    i, j, shifts, *_ = neighbor_list(positions.detach(), cutoff, cell.detach())
    return positions.index_select(0, j) - positions.index_select(0, i) + shifts.to(cell) @ cell


def compare(case: str, ours: Forward, indexed: Forward, *inputs: Tensor) -> Iterator[Row]:
    size, device = len(inputs[0]), inputs[0].device.type
    alone, step = partial(ours, *inputs), training_step(ours, *inputs)
    time = median_ms(step, device, budget_s=1)
    yield Row(case, size, time, "no gradient", median_ms(alone, device, budget_s=1))
    if size >= 10**6:
        peaks = peak_mib(step, device), peak_mib(alone, device)
        yield Row(f"{case}, memory", size, peaks[0], "no gradient", peaks[1], "MiB")
    if device == "cuda" or size <= MOST_INDEXED_ON_CPU:
        theirs = training_step(indexed, *inputs)
        for found, expected in zip(step(), theirs(), strict=True):
            assert (found - expected).norm() <= 1e-3 * expected.norm()
        yield Row(case, size, time, "torch's indexing", median_ms(theirs, device))
    if device == "cuda":
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        result = ours(*leaves)
        backward = partial(
            torch.autograd.grad, result, leaves, torch.randn_like(result), retain_graph=True
        )
        usual = median_ms(backward, device)
        with deterministic():
            time = median_ms(backward, device)
        yield Row(f"{case}, deterministic backward", size, time, "usual backward", usual)


def search_rows(name: str, points: Tensor, radius: float) -> Iterator[Row]:
    yield from compare(
        f"radius_search, {name}",
        lambda points: radius_search(points, radius, return_distances=True).distances,
        partial(distances_by_indexing, radius=radius),
        points,
    )
    yield from compare(
        f"radius_knn, {name}",
        lambda points: radius_knn(points, radius, 32).distances,
        partial(nearest_by_indexing, radius=radius),
        points,
    )


def list_rows(name: str, positions: Tensor, cell: Tensor, cutoff: float) -> Iterator[Row]:
    yield from compare(
        f"neighbor_list, {name}",
        lambda positions, cell: neighbor_list(positions, cutoff, cell).vectors,
        partial(vectors_by_indexing, cutoff=cutoff),
        positions,
        cell,
    )


def run(device: str, sizes: list[int] | None) -> Iterator[Row]:
    box, box_cell = load_cloud("water_box"), load_cloud("water_box.cell")
    for size in sizes or [10**4, 10**6]:
        for name, points, radius in clouds(size, device):
            yield from search_rows(name, points, radius)
            if name == "uniform":
                yield from list_rows(name, points, torch.eye(3, device=device), radius)
        if box is not None and box_cell is not None:
            positions, cell = (it.float().to(device) for it in tiled(box, box_cell, size))
            yield from list_rows("water", positions[:size], cell, CUTOFF)
