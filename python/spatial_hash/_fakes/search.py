import math

import torch
from torch import Tensor

from .register import register_fake

# The code of that dtype, as operators receive it.
_INT64 = 4


def real_dtype(points: Tensor) -> torch.dtype:
    return torch.float64 if points.dtype == torch.float64 else torch.float32


def neighbor_lists(
    points: Tensor, queries: Tensor, index_dtype: int, return_distances: bool
) -> tuple[Tensor, Tensor, Tensor]:
    pairs = torch.library.get_ctx().new_dynamic_size()
    return (
        points.new_empty(pairs, dtype=torch.int64 if index_dtype == _INT64 else torch.int32),
        points.new_empty(queries.shape[0] + 1, dtype=torch.int64),
        points.new_empty(pairs if return_distances else 0, dtype=real_dtype(points)),
    )


@register_fake("spatial_hash::_radius_search_coded")
@register_fake("spatial_hash::_radius_search_v2_coded")
def _radius_search(
    points: Tensor,
    radius: float,
    queries: Tensor | None,
    batch: Tensor | None,
    query_batch: Tensor | None,
    metric: str,
    inclusive: bool,
    exclude_self: bool,
    return_distances: bool,
    squared: bool,
    sort: str | None,
    index_dtype: int,
    *grid: object,
) -> tuple[Tensor, Tensor, Tensor]:
    queries = points if queries is None else queries
    return neighbor_lists(points, queries, index_dtype, return_distances)


@register_fake("spatial_hash::_radius_knn")
@register_fake("spatial_hash::_radius_knn_v2")
def _radius_knn(
    points: Tensor, radius: float, k: int, queries: Tensor | None, *options: object
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _nearest(points, queries, k, torch.int32)


@register_fake("spatial_hash::_knn_coded")
def _knn(
    points: Tensor,
    k: int,
    queries: Tensor | None,
    batch: Tensor | None,
    query_batch: Tensor | None,
    metric: str,
    exclude_self: bool,
    squared: bool,
    index_dtype: int,
    *tree: object,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _nearest(points, queries, k, torch.int64 if index_dtype == _INT64 else torch.int32)


def _nearest(
    points: Tensor, queries: Tensor | None, k: int, index_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rows = (points if queries is None else queries).shape[0]
    return (
        points.new_empty(rows, k, dtype=index_dtype),
        points.new_empty(rows, dtype=torch.int32),
        points.new_empty(rows, k, dtype=real_dtype(points)),
        points.new_empty(rows, dtype=torch.bool),
    )


def _record_words(points: Tensor, batch: Tensor | None) -> int:
    return (points.shape[0] + 8) * (real_dtype(points).itemsize + (0 if batch is None else 2))


@register_fake("spatial_hash::_point_tree_build")
def _point_tree_build(points: Tensor, batch: Tensor | None) -> Tensor:
    # As `Sections` in src/tree/mod.rs; a test holds the two together.
    count = points.shape[0]
    nodes = sum(count // 32**level + 1 for level in range(2, 8))
    words = (
        nodes * (56 * real_dtype(points).itemsize + 96)
        + (_record_words(points, batch) + 31) // 32 * 32
    )
    return points.new_empty(words + 2048 + 8 + count // 32 + 1, dtype=torch.int32)


@register_fake("spatial_hash::_hash_grid_build")
def _hash_grid_build(points: Tensor, cell_width: float, batch: Tensor | None) -> Tensor:
    # As `word_count` in src/cells/mod.rs; a test holds the two together.
    count = points.shape[0]
    buckets = (count + count // 2 + 8192) // 210 * 210 + 1
    return points.new_empty(_record_words(points, batch) + 8 + buckets + 2, dtype=torch.int32)


@register_fake("spatial_hash::_hash_grid_buckets")
def _hash_grid_buckets(
    points: Tensor, cell_width: float, batch: Tensor | None, dims: list[int]
) -> tuple[Tensor, ...]:
    lengths = [points.shape[0]] * 2 + [math.prod(dims)] * 2
    return tuple(points.new_empty(length, dtype=torch.int32) for length in lengths)


@register_fake("spatial_hash::_radius_count")
def _radius_count(
    points: Tensor, radius: float, queries: Tensor | None, *options: object
) -> Tensor:
    return points.new_empty((points if queries is None else queries).shape[0], dtype=torch.int32)


@register_fake("spatial_hash::_dbscan")
def _dbscan(points: Tensor, *options: object) -> Tensor:
    return points.new_empty(points.shape[0], dtype=torch.int32)
