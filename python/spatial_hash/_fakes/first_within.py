import torch
from torch import Tensor

from .register import register_fake


@register_fake("spatial_hash::_first_within")
def _first_within(points: Tensor, *options: object) -> Tensor:
    return points.new_empty(2, torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)
