import torch
from torch import Tensor

from .register import register_fake


@register_fake("spatial_hash::_farthest_points")
def _farthest_points(
    points: Tensor, count: int, batch: Tensor | None, batch_size: int, start: Tensor | None
) -> Tensor:
    return points.new_empty([count] if batch is None else [batch_size, count], dtype=torch.int32)


@register_fake("spatial_hash::_farthest_points_of_items")
def _of_items(points: Tensor, count: int, batch: Tensor, start: Tensor | None) -> Tensor:
    return points.new_empty(torch.library.get_ctx().new_dynamic_size(), count, dtype=torch.int32)


@register_fake("spatial_hash::_farthest_rows")
def _farthest_rows(
    points: Tensor, batch: Tensor | None, splits: Tensor, total: int, seed: Tensor | None
) -> Tensor:
    return points.new_empty(total, dtype=torch.int32)
