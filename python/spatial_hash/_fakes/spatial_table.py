import torch
from torch import Tensor

from .register import register_fake
from .search import neighbor_lists


@register_fake("spatial_hash::build_spatial_hash_table")
def _build_spatial_hash_table(
    points: Tensor,
    radius: float,
    points_row_splits: Tensor,
    hash_table_size_factor: float,
    max_hash_table_size: int = 33554432,
) -> tuple[Tensor, Tensor, Tensor]:
    # The number of buckets depends on the values of the row splits.
    cell_splits = torch.library.get_ctx().new_dynamic_size(min=1)
    return (
        points.new_empty(points.shape[0], dtype=torch.int32),
        points.new_empty(cell_splits, dtype=torch.int32),
        points.new_empty(points_row_splits.shape[0], dtype=torch.int32, device="cpu"),
    )


@register_fake("spatial_hash::_fixed_radius_search_coded")
def _fixed_radius_search(
    points: Tensor,
    queries: Tensor,
    radius: float,
    points_row_splits: Tensor,
    queries_row_splits: Tensor,
    hash_table_splits: Tensor,
    hash_table_index: Tensor,
    hash_table_cell_splits: Tensor,
    index_dtype: int = 3,
    metric: str = "L2",
    ignore_query_point: bool = False,
    return_distances: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    return neighbor_lists(points, queries, index_dtype, return_distances)


@register_fake("spatial_hash::_items_of_splits")
def _items_of_splits(
    points: Tensor, queries: Tensor, points_row_splits: Tensor, queries_row_splits: Tensor
) -> tuple[Tensor, ...]:
    return tuple(rows.new_empty(rows.shape[0], dtype=torch.int64) for rows in (points, queries))
