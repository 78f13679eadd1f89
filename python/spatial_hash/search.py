"""Exact neighbour search within a radius."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._arguments import checked_arguments
from ._derivatives import is_tracked
from .indexing import gather


class Neighbors(NamedTuple):
    """Query ``q`` has the neighbours ``index[row_splits[q]:row_splits[q + 1]]``.

    ``row_splits`` is int64. ``distances`` is aligned with ``index``, or empty if not asked for.
    """

    index: Tensor  # type: ignore[assignment]
    row_splits: Tensor
    distances: Tensor


class NearestNeighbors(NamedTuple):
    """Query ``q`` has the neighbours ``index[q, :counts[q]]``.

    ``index`` is int32 ``[Q, k]``, padded with -1, and ``distances`` is padded with infinity.
    ``truncated[q]`` is true where more than ``k`` points were within the radius.
    """

    index: Tensor  # type: ignore[assignment]
    counts: Tensor
    distances: Tensor
    truncated: Tensor


@checked_arguments
def radius_search(
    points: Tensor,
    radius: float,
    queries: Tensor | None = None,
    batch: Tensor | None = None,
    query_batch: Tensor | None = None,
    metric: str = "L2",
    inclusive: bool = True,
    exclude_self: bool = False,
    return_distances: bool = False,
    squared: bool = False,
    sort: str | None = None,
    index_dtype: torch.dtype = torch.int32,
) -> Neighbors:
    """Finds every point within ``radius`` of each query.

    The size of the result depends on the data, so on CUDA the call waits for the device, once.

    Args:
        points: ``[N, D]`` with D of 1 to 3, float32 or float64. Half types are computed and
            returned as float32. A point with NaN or infinity is in no pair.
        radius: positive and finite.
        queries: ``[Q, D]``, like ``points``. By default the points themselves.
        batch: an integer for each point, in any order. Neighbours share it.
        query_batch: the same for ``queries``. With ``queries``, give both or neither.
        metric: ``"L2"``, ``"L1"`` or ``"Linf"``.
        inclusive: whether a point exactly at the radius is a neighbour.
        exclude_self: drops each pair ``(i, i)``, but not other points at the same place. It cannot
            be used with ``queries``.
        return_distances: also returns the distances, which are differentiable in ``points`` and
            ``queries``, with gradient 0 at distance 0.
        squared: returns their squares instead.
        sort: orders each row by ``"index"``, or by ``"distance"`` and then index. With ``None`` the
            order is arbitrary, but the same on every run.
        index_dtype: ``torch.int32`` or ``torch.int64``.

    Returns:
        ``(index, row_splits, distances)``. Query ``q`` has the neighbours
        ``index[row_splits[q]:row_splits[q + 1]]``.
    """
    derives = return_distances and needs_gradient(points, queries)
    index, row_splits, distances = torch.ops.spatial_hash._radius_search(
        points, radius, queries, batch, query_batch, metric, inclusive, exclude_self,
        return_distances and not derives, squared, sort, index_dtype,
    )  # fmt: skip
    if derives:
        distances = list_distances(points, queries, index, row_splits, metric, squared)
    return Neighbors(index, row_splits, distances)


@checked_arguments
def radius_knn(
    points: Tensor,
    radius: float,
    k: int,
    queries: Tensor | None = None,
    batch: Tensor | None = None,
    query_batch: Tensor | None = None,
    metric: str = "L2",
    inclusive: bool = True,
    exclude_self: bool = False,
    keep: str = "nearest",
    squared: bool = False,
) -> NearestNeighbors:
    """Finds up to ``k`` points within ``radius`` of each query.

    The shapes are fixed, so the call never waits, and can be captured in a CUDA graph. Read the
    padded ``index`` with :func:`gather`. The distances are differentiable in ``points`` and
    ``queries``, with gradient 0 at distance 0 and at padding.

    Args:
        k: from 1 to 65,536.
        keep: ``"nearest"`` keeps and orders by distance, and then index; ``"first"`` by index.

    The other arguments are those of :func:`radius_search`.

    Returns:
        ``(index, counts, distances, truncated)``. ``index`` and ``distances`` are ``[Q, k]``,
        padded with -1 and infinity, and ``truncated`` is true where more were within the radius.
    """
    index, counts, distances, truncated = torch.ops.spatial_hash._radius_knn(
        points,
        radius,
        k,
        queries,
        batch,
        query_batch,
        metric,
        inclusive,
        exclude_self,
        keep,
        squared,
    )
    if needs_gradient(points, queries):
        distances = padded_distances(points, queries, index, metric, squared)
    return NearestNeighbors(index, counts, distances, truncated)


@checked_arguments
def edge_index(neighbors: Neighbors) -> Tensor:
    """The pairs that :func:`radius_search` found, as int64 ``[2, E]``.

    Row 0 is the neighbour and row 1 the query, as PyTorch Geometric expects.
    """
    return torch.stack(
        [neighbors.index.long(), _query_of_pairs(neighbors.index, neighbors.row_splits)]
    )


def _query_of_pairs(index: Tensor, row_splits: Tensor) -> Tensor:
    return torch.repeat_interleave(row_splits.diff(), output_size=index.shape[0])


# The operators record no gradient. Where one is needed, these derive the distances from the indices
# with torch's own operators, which also serve second derivatives and models loaded from C++.


def needs_gradient(points: Tensor, queries: Tensor | None) -> bool:
    return is_tracked(points) or (queries is not None and is_tracked(queries))


def list_distances(
    points: Tensor,
    queries: Tensor | None,
    index: Tensor,
    row_splits: Tensor,
    metric: str,
    squared: bool,
) -> Tensor:
    points = _real(points)
    queries = points if queries is None else _real(queries)
    centres = queries.index_select(0, _query_of_pairs(index, row_splits))
    return _lengths(points.index_select(0, index) - centres, metric, squared)


def padded_distances(
    points: Tensor, queries: Tensor | None, index: Tensor, metric: str, squared: bool
) -> Tensor:
    points = _real(points)
    queries = points if queries is None else _real(queries)
    padding = index < 0
    # A query that is not finite has only padding, and must not spread its NaN.
    offsets = (gather(points, index) - queries.unsqueeze(1)).masked_fill(padding.unsqueeze(2), 0)
    return _lengths(offsets, metric, squared).masked_fill(padding, float("inf"))


def _real(points: Tensor) -> Tensor:
    return points if points.dtype == torch.float64 else points.float()


def _lengths(offsets: Tensor, metric: str, squared: bool) -> Tensor:
    if metric == "Linf":
        total = offsets.abs().amax(-1)
    else:
        # In the operators' order, x + (y + z), so that the sums are the same.
        terms = (offsets * offsets if metric == "L2" else offsets.abs()).unbind(-1)
        total = terms[-1]
        for axis in range(len(terms) - 2, -1, -1):
            total = terms[axis] + total
    if metric != "L2":
        return total * total if squared else total
    if squared:
        return total
    # The root's slope at zero is infinite.
    coincident = total == 0
    return total.masked_fill(coincident, 1).sqrt().masked_fill(coincident, 0)
