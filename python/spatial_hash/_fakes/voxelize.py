import math
from typing import Any

import torch
from torch import Tensor
from torch.library import get_ctx

from .register import register_fake
from .segments import _scatter


def _ints(like: Tensor, *shapes: Any) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(shape, dtype=torch.int32) for shape in shapes)


def _voxel_keys(given: Tensor, batch: Tensor | None, voxels: Any) -> tuple[Tensor, ...]:
    return _ints(given, [voxels, given.shape[1]], [0 if batch is None else voxels])


@register_fake("spatial_hash::_voxelize_fixed")
def _voxelize_fixed(
    points: Tensor,
    voxel_size: list[float],
    batch: Tensor | None,
    low: list[float] | None,
    high: list[float] | None,
    features: Tensor | None,
    reduce: str,
    voxels: Any,
) -> tuple[Tensor, ...]:
    keys, (inverse, counts) = (
        _voxel_keys(points, batch, voxels),
        _ints(points, points.shape[:1], [voxels]),
    )
    if features is None:
        return *keys, inverse, counts, points.new_empty(0), *_ints(points, [0], [0])
    reduced = _scatter(features, inverse, voxels, reduce)
    return *keys, inverse, counts, *reduced, torch.empty_like(inverse)


@register_fake("spatial_hash::_voxelize_v2")
def _voxelize_v2(
    points: Tensor,
    voxel_size: list[float],
    batch: Tensor | None,
    low: list[float] | None,
    high: list[float] | None,
    features: Tensor | None,
    reduce: str,
) -> Any:
    voxels = get_ctx().new_dynamic_size()
    return _voxelize_fixed(points, voxel_size, batch, low, high, features, reduce, voxels)


@register_fake("spatial_hash::_voxelize")
def _voxelize(points: Tensor, voxel_size: list[float], batch: Tensor | None) -> Any:
    return _voxelize_v2(points, voxel_size, batch, None, None, None, "")[:4]


@register_fake("spatial_hash::_kernel_map")
def _kernel_map(
    coords: Tensor,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    batch: Tensor | None,
    submanifold: bool,
) -> tuple[Tensor, ...]:
    outputs = coords.shape[0] if submanifold else get_ctx().new_dynamic_size()
    pairs = get_ctx().new_dynamic_size()
    taps = math.prod(kernel_size[axis % len(kernel_size)] for axis in range(coords.shape[1]))
    splits = torch.empty(taps + 1, dtype=torch.int64, device="cpu")
    return *_voxel_keys(coords, batch, outputs), *_ints(coords, [pairs], [pairs]), splits


@register_fake("spatial_hash::_voxelize_features")
def _voxelize_features(features: Tensor, inverse: Tensor, voxels: int, reduce: str) -> Tensor:
    dtype = features.dtype if reduce in ("sum", "mean") else torch.int64
    return features.new_empty(voxels, features.shape[1], dtype=dtype)
