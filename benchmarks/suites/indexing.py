"""Moving values along indices, beside the lines of plain torch that do the same."""

import statistics
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

import spatial_hash as sh

from ..harness import Row, median_ms
from ..training_inputs import clouds, deterministic, training_step
from .voxelize import packed_unique

CHANNELS = 32
# With more points, a peer's weighted sum takes many seconds on a CPU.
MOST_SUMMED_ON_CPU = 10**5


def beside(case: str, points: Tensor, ours: Callable, peer: str, theirs: Callable) -> Row:
    """Both give a tensor or a tuple of them."""
    found, expected = (it if isinstance(it, tuple) else (it,) for it in (ours(), theirs()))
    for one, other in zip(found, expected, strict=True):
        assert (one - other).float().norm() <= 1e-4 * other.float().norm()
    del found, expected, one, other
    device = points.device.type
    return Row(case, len(points), median_ms(ours, device), peer, median_ms(theirs, device))


def means_by_packed_keys(points: Tensor, size: float, features: Tensor) -> Tensor:
    inverse, counts = packed_unique(points, size)
    sums = features.new_zeros(len(counts), features.shape[1]).index_add_(0, inverse, features)
    return sums / counts[:, None]


def voxelize_row(name: str, points: Tensor, size: float, channels: int) -> Row:
    features, device = points.new_empty(len(points), channels).normal_(), points.device.type
    forms = (
        lambda features: sh.voxelize(points, size, features=features).features,
        partial(means_by_packed_keys, points, size),
    )
    # The two number their voxels differently.
    torch.testing.assert_close(*(form(features).norm() for form in forms), rtol=1e-3, atol=0)
    # Much of so short a step is waking autograd's thread, whose time drifts. So they take turns.
    steps = [training_step(form, features) for form in forms]
    turns = [[median_ms(it, device) for it in steps] for _ in range(7 if device == "cuda" else 1)]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    case = f"voxelize step, {channels} channels, {name}"
    return Row(case, len(points), ours, "packed unique + index_add", theirs)


def voxel_rows(name: str, points: Tensor, size: float) -> Iterator[Row]:
    yield from (voxelize_row(name, points, size, channels) for channels in (3, 64))
    voxels = sh.voxelize(points, size)
    count, index = len(voxels.coords), voxels.inverse.long()
    for channels in (3, CHANNELS):
        table = points.new_empty(count, channels).normal_()
        calls = partial(sh.gather, index=index), lambda table: table.index_select(0, index)
        case = f"{channels} channels, {name}"
        ours, theirs = (partial(call, table) for call in calls)
        yield beside(f"gather, {case}", points, ours, "index_select", theirs)
        ours, theirs = (training_step(call, table) for call in calls)
        yield beside(f"gather step, {case}", points, ours, "index_select", theirs)
    values = points.new_empty(len(points), CHANNELS).normal_()
    yield beside(
        f"scatter, {name}",
        points,
        partial(sh.scatter, values, index, count),
        "index_add_",
        lambda: values.new_zeros(count, CHANNELS).index_add_(0, index, values),
    )
    yield beside(
        f"group_indices, {name}",
        points,
        partial(sh.group_indices, index, count, 8),
        "stable argsort",
        partial(groups_by_sorting, index, count, 8),
    )


def groups_by_sorting(index: Tensor, size: int, k: int) -> Tensor:
    rows, order = index.sort(stable=True)
    starts = torch.searchsorted(rows, torch.arange(size + 1, device=index.device))
    places = starts[:-1, None] + torch.arange(k, device=index.device)
    return order[places.clamp(max=len(index) - 1)].where(places < starts[1:, None], -1)


def gather_sum_rows(name: str, points: Tensor, radius: float) -> Iterator[Row]:
    index, splits, _ = sh.radius_search(points, radius, sort="index")
    size, device, offsets = len(points), points.device.type, splits.int()
    inputs = points.new_empty(size, CHANNELS).normal_(), points.new_empty(len(index)).normal_()

    def by_bags(values: Tensor, weights: Tensor) -> Tensor:
        return embedding_bag(index, values, offsets[:-1], mode="sum", per_sample_weights=weights)

    ours = training_step(lambda values, it: sh.gather_sum(values, index, it, splits), *inputs)
    case = f"gather_sum step, {name}"
    yield beside(case, points, ours, "embedding_bag", training_step(by_bags, *inputs))
    with warnings.catch_warnings(action="ignore"):
        matrix = torch.sparse_csr_tensor(offsets, index, inputs[1], (size, size))
        product = training_step(torch.sparse.mm, matrix, inputs[0])
        time = median_ms(ours, device)
        yield Row(case, size, time, "sparse CSR product", median_ms(product, device))
    if device == "cuda":
        with deterministic():
            yield Row(f"{case}, deterministic", size, median_ms(ours, device), "usual step", time)


def edge_rows(name: str, points: Tensor, radius: float) -> Iterator[Row]:
    for search, found in [
        ("radius_search", sh.radius_search(points, radius)),
        ("radius_knn", sh.radius_knn(points, radius, 32)),
        ("neighbor_list", sh.neighbor_list(points, radius)),
    ]:
        ours = partial(sh.edge_index, found)
        yield beside(f"edge_index, {search}, {name}", points, ours, "a copy", ours().clone)


def run(device: str, sizes: list[int] | None) -> Iterator[Row]:
    for size in sizes or [10**4, 10**6]:
        for name, points, radius in clouds(size, device):
            yield from voxel_rows(name, points, radius)
            yield from edge_rows(name, points, radius)
            most = size if device == "cuda" else MOST_SUMMED_ON_CPU
            yield from gather_sum_rows(name, points[:most], radius)
