"""Open3D-ML's three search layers, and the functions behind them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arguments import checked_arguments
from ..indexing import gather
from ._wide import slots_for


class HashTable(NamedTuple):
    """Open3D's spatial hash table. It serves only the points and radius it was built for."""

    hash_table_index: Tensor
    hash_table_cell_splits: Tensor
    hash_table_splits: Tensor


class SearchResult(NamedTuple):
    """Query ``q`` has ``neighbors_index[neighbors_row_splits[q]:neighbors_row_splits[q + 1]]``.

    ``neighbors_distance`` is empty unless asked for. It is squared for L2, and has no gradient.
    """

    neighbors_index: Tensor
    neighbors_row_splits: Tensor
    neighbors_distance: Tensor


@checked_arguments
def build_spatial_hash_table(
    points: Tensor,
    radius: float,
    points_row_splits: Tensor,
    hash_table_size_factor: float,
    max_hash_table_size: int = 33554432,
) -> HashTable:
    """Builds a table that :class:`FixedRadiusSearch` takes as ``hash_table``.

    Batch item ``b`` owns ``points[points_row_splits[b]:points_row_splits[b + 1]]``, and gets
    ``hash_table_size_factor`` buckets for each point, up to ``max_hash_table_size``.
    """
    index, cell_splits, splits = torch.ops.spatial_hash.build_spatial_hash_table(
        points, radius, points_row_splits, hash_table_size_factor, max_hash_table_size
    )
    return HashTable(index, cell_splits, splits)


@checked_arguments
def fixed_radius_search(
    points: Tensor,
    queries: Tensor,
    radius: float,
    points_row_splits: Tensor,
    queries_row_splits: Tensor,
    hash_table_splits: Tensor,
    hash_table_index: Tensor,
    hash_table_cell_splits: Tensor,
    index_dtype: torch.dtype = torch.int32,
    metric: str = "L2",
    ignore_query_point: bool = False,
    return_distances: bool = False,
) -> SearchResult:
    """Searches through a table. :class:`FixedRadiusSearch` describes the arguments."""
    index, row_splits, distances = torch.ops.spatial_hash.fixed_radius_search(
        points, queries, radius, points_row_splits, queries_row_splits, hash_table_splits,
        hash_table_index, hash_table_cell_splits, index_dtype, metric, ignore_query_point,
        return_distances,
    )  # fmt: skip
    return SearchResult(index, row_splits, distances)


class FixedRadiusSearch(torch.nn.Module):
    """Finds every point within a radius of each query, the boundary included.

    Args:
        metric: ``"L2"``, ``"L1"`` or ``"Linf"``.
        ignore_query_point: drops the points whose coordinates equal the query's.
        return_distances: also returns the distances, squared for ``"L2"``.
        max_hash_table_size: the most buckets of one batch item.
        index_dtype: ``torch.int32`` or ``torch.int64``.
        kwargs: ignored, as in the original.
    """

    def __init__(
        self,
        metric: str = "L2",
        ignore_query_point: bool = False,
        return_distances: bool = False,
        max_hash_table_size: int = 33554432,
        index_dtype: torch.dtype = torch.int32,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        _check_index_dtype(index_dtype)
        self.metric = metric
        self.ignore_query_point = ignore_query_point
        self.return_distances = return_distances
        self.max_hash_table_size = max_hash_table_size
        self.index_dtype = index_dtype

    @checked_arguments
    def forward(
        self,
        points: Tensor,
        queries: Tensor,
        radius: float | int | Tensor,
        points_row_splits: Tensor | None = None,
        queries_row_splits: Tensor | None = None,
        hash_table_size_factor: float = 1 / 64,
        hash_table: HashTable | None = None,
    ) -> SearchResult:
        """Searches ``points`` ``[N, 3]`` from ``queries`` ``[Q, 3]``, both float32 or float64.

        Args:
            radius: a positive number or a 0-d tensor.
            points_row_splits: int64 ``[B + 1]``, where each batch item starts. By default one item.
            queries_row_splits: the same for the queries.
            hash_table_size_factor: buckets for each point.
            hash_table: from :func:`build_spatial_hash_table`, ours or Open3D's.
        """
        points, points_row_splits = _with_row_splits(points, points_row_splits)
        queries, queries_row_splits = _with_row_splits(queries, queries_row_splits)
        # TorchScript takes the members of a union one at a time.
        if isinstance(radius, Tensor):  # noqa: SIM114
            length = float(radius)
        elif isinstance(radius, int):
            length = float(radius)
        else:
            length = float(radius)
        if hash_table is None:
            hash_table = build_spatial_hash_table(
                points, length, points_row_splits, hash_table_size_factor, self.max_hash_table_size
            )
        return fixed_radius_search(
            points, queries, length, points_row_splits, queries_row_splits,
            hash_table.hash_table_splits, hash_table.hash_table_index,
            hash_table.hash_table_cell_splits, self.index_dtype, self.metric,
            self.ignore_query_point, self.return_distances,
        )  # fmt: skip


@checked_arguments
def knn_search(
    points: Tensor,
    queries: Tensor,
    k: int,
    points_row_splits: Tensor,
    queries_row_splits: Tensor,
    index_dtype: torch.dtype = torch.int32,
    metric: str = "L2",
    ignore_query_point: bool = False,
    return_distances: bool = False,
) -> SearchResult:
    """The function behind :class:`KNNSearch`, which describes the arguments."""
    batch, query_batch = _items(points, queries, points_row_splits, queries_row_splits)
    k = slots_for(k, points)
    # The original sums from left to right, and this search from right to left.
    index, _, distances, _ = torch.ops.spatial_hash._knn(
        points.detach().flip(1), k, queries.detach().flip(1), batch, query_batch, metric, False,
        metric == "L2", index_dtype,
    )  # fmt: skip
    kept = index >= 0
    if ignore_query_point:
        kept = kept & (gather(points.detach(), index) != queries.unsqueeze(1)).any(2)
    row_splits = torch.nn.functional.pad(kept.sum(1).cumsum(0), [1, 0])
    return _kept(index.flatten(), row_splits, distances.flatten(), kept.flatten(), return_distances)


@checked_arguments
def radius_search(
    points: Tensor,
    queries: Tensor,
    radii: Tensor,
    points_row_splits: Tensor,
    queries_row_splits: Tensor,
    index_dtype: torch.dtype = torch.int32,
    metric: str = "L2",
    ignore_query_point: bool = False,
    return_distances: bool = False,
    normalize_distances: bool = False,
) -> SearchResult:
    """The function behind :class:`RadiusSearch`, which describes the arguments."""
    batch, query_batch = _items(points, queries, points_row_splits, queries_row_splits)
    if radii.dim() != 1 or radii.shape[0] != queries.shape[0] or radii.dtype != points.dtype:
        raise RuntimeError(
            f"radii must be [{queries.shape[0]}] in the dtype of points, {points.dtype}, "
            f"got {radii.shape} in {radii.dtype}"
        )
    points, queries, radii = points.detach(), queries.detach(), radii.detach()
    index, row_splits, distances = torch.ops.spatial_hash._radius_search_v2(
        points.flip(1), 0.0, queries.flip(1), batch, query_batch, metric, False, False,
        return_distances, metric == "L2", None, index_dtype, None, 0.0, radii,
    )  # fmt: skip
    normalizes = return_distances and normalize_distances
    if not (normalizes or ignore_query_point):
        return SearchResult(index, row_splits, distances)
    owners = torch.ops.spatial_hash._edge_index(index, row_splits)[1]
    if normalizes:
        distances = distances / gather(radii * radii if metric == "L2" else radii, owners)
    if not ignore_query_point:
        return SearchResult(index, row_splits, distances)
    kept = (gather(points, index) != gather(queries, owners)).any(1)
    row_splits = torch.nn.functional.pad(kept.cumsum(0), [1, 0]).index_select(0, row_splits)
    return _kept(index, row_splits, distances, kept, return_distances)


class KNNSearch(torch.nn.Module):
    """Finds the ``k`` points nearest to each query, by distance and then index.

    ``ignore_query_point`` drops points after the ``k`` are chosen, so rows get shorter. The other
    arguments are those of :class:`FixedRadiusSearch`.
    """

    def __init__(
        self,
        metric: str = "L2",
        ignore_query_point: bool = False,
        return_distances: bool = False,
        index_dtype: torch.dtype = torch.int32,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        _check_index_dtype(index_dtype)
        self.metric = metric
        self.ignore_query_point = ignore_query_point
        self.return_distances = return_distances
        self.index_dtype = index_dtype

    @checked_arguments
    def forward(
        self,
        points: Tensor,
        queries: Tensor,
        k: int,
        points_row_splits: Tensor | None = None,
        queries_row_splits: Tensor | None = None,
    ) -> SearchResult:
        """As :meth:`FixedRadiusSearch.forward`, with ``k`` from 1 to 65,536."""
        points, points_row_splits = _with_row_splits(points, points_row_splits)
        queries, queries_row_splits = _with_row_splits(queries, queries_row_splits)
        return knn_search(
            points, queries, k, points_row_splits, queries_row_splits, self.index_dtype,
            self.metric, self.ignore_query_point, self.return_distances,
        )  # fmt: skip


class RadiusSearch(torch.nn.Module):
    """Finds every point strictly within each query's own radius.

    ``normalize_distances`` divides each distance by its query's radius, or for ``"L2"`` by the
    square of that. The other arguments are those of :class:`FixedRadiusSearch`.
    """

    def __init__(
        self,
        metric: str = "L2",
        ignore_query_point: bool = False,
        return_distances: bool = False,
        normalize_distances: bool = False,
        index_dtype: torch.dtype = torch.int32,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        _check_index_dtype(index_dtype)
        self.metric = metric
        self.ignore_query_point = ignore_query_point
        self.return_distances = return_distances
        self.normalize_distances = normalize_distances
        self.index_dtype = index_dtype

    @checked_arguments
    def forward(
        self,
        points: Tensor,
        queries: Tensor,
        radii: Tensor,
        points_row_splits: Tensor | None = None,
        queries_row_splits: Tensor | None = None,
    ) -> SearchResult:
        """As :meth:`FixedRadiusSearch.forward`, with ``radii`` ``[Q]`` in the points' dtype."""
        points, points_row_splits = _with_row_splits(points, points_row_splits)
        queries, queries_row_splits = _with_row_splits(queries, queries_row_splits)
        return radius_search(
            points, queries, radii, points_row_splits, queries_row_splits, self.index_dtype,
            self.metric, self.ignore_query_point, self.return_distances, self.normalize_distances,
        )  # fmt: skip


def _check_index_dtype(index_dtype: torch.dtype) -> None:
    if index_dtype not in (torch.int32, torch.int64):
        # The original's type of exception.
        raise AssertionError(f"index_dtype must be int32 or int64, got {index_dtype}")


def _items(
    points: Tensor, queries: Tensor, points_row_splits: Tensor, queries_row_splits: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """Checks all four, and gives the batch vectors. One item is searched faster without."""
    batch, query_batch = torch.ops.spatial_hash._items_of_splits(
        points, queries, points_row_splits, queries_row_splits
    )
    if points_row_splits.shape[0] == 2:
        return None, None
    return batch, query_batch


def _kept(
    index: Tensor, row_splits: Tensor, distances: Tensor, kept: Tensor, return_distances: bool
) -> SearchResult:
    places = kept.nonzero().squeeze(1)
    distances = distances.index_select(0, places) if return_distances else distances.new_empty([0])
    return SearchResult(index.index_select(0, places), row_splits, distances)


def _one_item(points: Tensor) -> Tensor:
    return torch.arange(2, device="cpu") * points.shape[0]


def _with_row_splits(cloud: Tensor, row_splits: Tensor | None) -> tuple[Tensor, Tensor]:
    """A layer's cloud with its splits: those given, a ragged tensor's own, or else one item's."""
    if not torch.jit.is_scripting():
        cloud, row_splits = _unless_ragged(cloud, row_splits)
    if row_splits is None:
        row_splits = _one_item(cloud)
    return cloud, row_splits


def _unless_ragged(points: Any, row_splits: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Open3D's ``RaggedTensor`` brings its own splits."""
    return (
        (points.values, points.row_splits)
        if hasattr(points, "row_splits")
        else (points, row_splits)
    )
