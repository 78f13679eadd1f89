"""Open3D-ML's ``FixedRadiusSearch`` layer, and the two functions behind it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arguments import checked_arguments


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
        if index_dtype not in (torch.int32, torch.int64):
            # The original's type of exception.
            raise AssertionError(f"index_dtype must be int32 or int64, got {index_dtype}")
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
        if not torch.jit.is_scripting():
            points, points_row_splits = _unless_ragged(points, points_row_splits)
            queries, queries_row_splits = _unless_ragged(queries, queries_row_splits)
        if points_row_splits is None:
            points_row_splits = _one_item(points)
        if queries_row_splits is None:
            queries_row_splits = _one_item(queries)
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


def _one_item(points: Tensor) -> Tensor:
    return torch.arange(2, device="cpu") * points.shape[0]


def _unless_ragged(points: Any, row_splits: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Open3D's ``RaggedTensor`` brings its own splits."""
    return (
        (points.values, points.row_splits)
        if hasattr(points, "row_splits")
        else (points, row_splits)
    )
