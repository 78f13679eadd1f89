"""Exact neighbour search: within a radius, or the nearest at any distance."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ._arguments import checked_arguments
from .edges import edge_index as edge_index
from .periodic import axis_flags


class Neighbors(NamedTuple):
    """Query ``q`` has the neighbours ``index[row_splits[q]:row_splits[q + 1]]``.

    ``row_splits`` is int64. ``distances`` is aligned with ``index``, or empty if not asked for.
    """

    index: Tensor  # type: ignore[assignment]
    row_splits: Tensor
    distances: Tensor


class NearestNeighbors(NamedTuple):
    """Query ``q`` has the neighbours ``index[q, :counts[q]]``.

    ``index`` is ``[Q, k]``, padded with -1, and ``distances`` is padded with infinity.
    ``truncated[q]`` is true where more than ``k`` points were within the radius.
    """

    index: Tensor  # type: ignore[assignment]
    counts: Tensor
    distances: Tensor
    truncated: Tensor


def split_radius(
    radius: float | int | Tensor, points: Tensor, queries: Tensor | None, cell: Tensor | None = None
) -> tuple[float, Tensor | None]:
    """As operators take it: a number, and in its place a radius for each query."""
    if isinstance(radius, Tensor):
        rows = (points if queries is None else queries).shape[:1]
        is_of_each = radius.shape == rows and radius.device == points.device and cell is None
        if is_of_each or radius.numel() != 1:
            return 0.0, radius
        return float(radius.detach()), None
    if isinstance(radius, int):
        return float(radius), None
    return radius, None


@checked_arguments
def radius_search(
    points: Tensor,
    radius: float | int | Tensor,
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
    point_radii: Tensor | None = None,
) -> Neighbors:
    """Finds every point within ``radius`` of each query.

    The size of the result depends on the data, so on CUDA the call waits for the device, once.

    Args:
        points: ``[N, D]`` with D of 1 to 3, float32 or float64. Half types are computed and
            returned as float32. A point with NaN or infinity is in no pair.
        radius: a number, positive and finite, or a tensor ``[Q]``. In that, 0 finds coincident
            points if ``inclusive``, infinity all finite ones, and a negative radius or NaN none.
            Any other tensor of one element is a number.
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
        point_radii: ``[N]``. A pair's radius is then its query's plus its point's, and the number
            ``radius`` may be 0. No radius gets a gradient.

    Returns:
        ``(index, row_splits, distances)``. Query ``q`` has the neighbours
        ``index[row_splits[q]:row_splits[q + 1]]``.
    """
    number, radii = split_radius(radius, points, queries)
    index, row_splits, distances = torch.ops.spatial_hash._radius_search_v2(
        points, number, queries, batch, query_batch, metric, inclusive, exclude_self,
        return_distances, squared, sort, index_dtype, None, 0.0, radii, point_radii,
    )  # fmt: skip
    return Neighbors(index, row_splits, distances)


@checked_arguments
def radius_knn(
    points: Tensor,
    radius: float | int | Tensor,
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
        radius: as in :func:`radius_search`, but the number may be infinite.
        k: from 1 to 65,536.
        keep: ``"nearest"`` keeps and orders by distance (for ``"L2"``, its square), and then index;
            ``"first"`` by index.

    The other arguments are those of :func:`radius_search`.

    Returns:
        ``(index, counts, distances, truncated)``. ``index`` and ``distances`` are ``[Q, k]``,
        padded with -1 and infinity, and ``truncated`` is true where more were within the radius.
    """
    number, radii = split_radius(radius, points, queries)
    index, counts, distances, truncated = torch.ops.spatial_hash._radius_knn_v2(
        points, None if number == math.inf else number, k, queries, batch, query_batch, metric,
        inclusive, exclude_self, keep, squared, None, 0.0, radii,
    )  # fmt: skip
    return NearestNeighbors(index, counts, distances, truncated)


@checked_arguments
def knn(
    points: Tensor,
    k: int,
    queries: Tensor | None = None,
    batch: Tensor | None = None,
    query_batch: Tensor | None = None,
    metric: str = "L2",
    exclude_self: bool = False,
    squared: bool = False,
    index_dtype: torch.dtype = torch.int32,
) -> NearestNeighbors:
    """Finds the ``k`` points nearest to each query, at any distance.

    Rows are ordered by distance, and then index. The call never waits, and can be captured in a
    CUDA graph. The distances are differentiable in ``points`` and ``queries``, with gradient 0 at
    distance 0 and at padding. One that overflows is infinite, and still a neighbour's.

    >>> knn(torch.tensor([[0.0], [1.0], [3.0]]), 2).index.tolist()
    [[0, 1], [1, 0], [2, 1]]

    Args:
        k: from 1 to 65,536.

    The other arguments are those of :func:`radius_search`.

    Returns:
        ``(index, counts, distances, truncated)``. ``index`` and ``distances`` are ``[Q, k]``,
        padded with -1 and infinity where the query is not finite, or its item has fewer than ``k``
        points.
    """
    index, counts, distances, truncated = torch.ops.spatial_hash._knn(
        points, k, queries, batch, query_batch, metric, exclude_self, squared, index_dtype
    )
    return NearestNeighbors(index, counts, distances, truncated)


@checked_arguments
def radius_count(
    points: Tensor,
    radius: float | int | Tensor,
    queries: Tensor | None = None,
    batch: Tensor | None = None,
    query_batch: Tensor | None = None,
    metric: str = "L2",
    inclusive: bool = True,
    exclude_self: bool = False,
    cell: Tensor | None = None,
    pbc: bool | int | list[bool] | tuple[bool, bool, bool] | Tensor = True,
) -> Tensor:
    """Counts the points within ``radius`` of each query. It stores no pair, and never waits.

    Args:
        cell: a periodic box, as in :func:`neighbor_list`, whose pairs are then counted: strictly
            within the radius, by ``"L2"``, with every image, and each point with itself unless
            ``exclude_self``. On CUDA, a bad cell or position gives counts of -1. The radius must
            then be a number.
        pbc: which axes of ``cell`` are periodic.

    The other arguments are those of :func:`radius_search`.

    Returns:
        int32 ``[Q]``, the lengths of the rows that :func:`radius_search` gives.
    """
    flags, pbc_tensor = axis_flags(pbc)
    number, radii = split_radius(radius, points, queries, cell)
    counts: Tensor = torch.ops.spatial_hash._radius_count(
        points, number, queries, batch, query_batch, metric, inclusive, exclude_self, cell, flags,
        pbc_tensor, radii,
    )  # fmt: skip
    return counts
