import torch
from torch import Tensor

from .register import register_fake


@register_fake("spatial_hash::_nearest_rows")
def _nearest_rows(
    points: Tensor, queries: Tensor, k: int, *options: object
) -> tuple[Tensor, Tensor]:
    shape, real = (queries.shape[0], k), torch.promote_types(points.dtype, torch.float32)
    return points.new_empty(shape, dtype=torch.int32), points.new_empty(shape, dtype=real)
