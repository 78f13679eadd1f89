import torch
from torch import Tensor

from .register import register_fake


@register_fake("spatial_hash::_voxelize")
def _voxelize(points: Tensor, voxel_size: list[float], batch: Tensor | None) -> tuple[Tensor, ...]:
    voxels = torch.library.get_ctx().new_dynamic_size()
    shapes = [
        [voxels, points.shape[1]],
        [0 if batch is None else voxels],
        points.shape[:1],
        [voxels],
    ]
    return tuple(points.new_empty(shape, dtype=torch.int32) for shape in shapes)  # type: ignore[call-overload]


@register_fake("spatial_hash::_voxelize_features")
def _voxelize_features(features: Tensor, inverse: Tensor, voxels: int, reduce: str) -> Tensor:
    dtype = features.dtype if reduce in ("sum", "mean") else torch.int64
    return features.new_empty(voxels, features.shape[1], dtype=dtype)
