"""Grouping points into voxels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._arguments import checked_arguments
from .indexing import first_positions, reduce_rows, take_rows


class Voxels(NamedTuple):
    """The V occupied voxels of N points, in order of first appearance.

    Attributes:
        coords: int32 ``[V, D]``. Voxel ``c`` spans ``c * voxel_size`` to ``(c + 1) * voxel_size``.
        batch: int32 ``[V]``, each voxel's batch item. Empty without ``batch``.
        inverse: int32 ``[N]``, each point's voxel, or -1 for a point with NaN or infinity.
        counts: int32 ``[V]``, the number of points in each voxel.
        features: ``[V, ...]``, the reduced features. Empty without ``features``.
    """

    coords: Tensor
    batch: Tensor
    inverse: Tensor
    counts: Tensor
    features: Tensor


@checked_arguments
def voxelize(
    points: Tensor,
    voxel_size: int | float | list[float] | list[int] | tuple[float, float, float] | Tensor,
    batch: Tensor | None = None,
    features: Tensor | None = None,
    reduce: str = "mean",
) -> Voxels:
    """Groups points by ``floor(points / voxel_size)``, and reduces each group's features.

    The result is the same, bit for bit, on every run and device. Its size depends on the data, so
    on CUDA the call waits for the device, once.

    Args:
        points: ``[N, D]`` with D of 1 to 3. The division is in their dtype, or in float32 for half
            types. A point with NaN or infinity is in no voxel. A coordinate beyond int32 raises.
        voxel_size: a positive number, or one for each axis.
        batch: an integer for each point, within int32, in any order. A voxel's points share it.
        features: ``[N, ...]`` of any real dtype. Pass ``points`` to get the centroids.
        reduce: ``"mean"``, ``"sum"``, ``"max"``, ``"min"`` or ``"first"``. All are differentiable
            in ``features``; of equal extremes, the first point gets the gradient. The dtype is
            kept, except that integers have a float32 mean and an int64 sum.
    """
    if reduce not in ["mean", "sum", "max", "min", "first"]:
        raise ValueError(f'reduce must be "mean", "sum", "max", "min" or "first", got "{reduce}"')
    coords, items, inverse, counts = torch.ops.spatial_hash._voxelize(
        points, _per_axis(voxel_size), batch
    )
    if features is None:
        return Voxels(coords, items, inverse, counts, points.new_empty([0]))
    return Voxels(coords, items, inverse, counts, _reduce(features, inverse, counts, reduce))


def _per_axis(
    size: int | float | list[float] | list[int] | tuple[float, float, float] | Tensor,
) -> list[float]:
    if isinstance(size, Tensor):
        sizes: list[float] = size.reshape(-1).double().tolist()
        return sizes
    if not torch.jit.is_scripting():
        return _floats(size)
    # TorchScript takes the members of a union one at a time.
    if isinstance(size, int):
        return [float(size)]
    if isinstance(size, float):
        return [size]
    if torch.jit.isinstance(size, list[int]):
        return [float(one) for one in size]
    if torch.jit.isinstance(size, list[float]):
        return [float(one) for one in size]
    return [size[0], size[1], size[2]]


def _floats(size: Any) -> list[float]:
    """Takes NumPy's numbers and arrays too."""
    is_sequence = isinstance(size, list | tuple) or getattr(size, "ndim", 0) > 0
    return [float(one) for one in size] if is_sequence else [float(size)]


def _reduce(features: Tensor, inverse: Tensor, counts: Tensor, reduce: str) -> Tensor:
    points, voxels = inverse.shape[0], counts.shape[0]
    if features.dim() == 0 or features.shape[0] != points:
        raise ValueError(f"features must have {points} rows, like points, got {features.shape}")
    if features.is_complex():
        raise TypeError(f"features must be real, got {features.dtype}")
    if features.device != inverse.device:
        raise RuntimeError(
            f"features must be on the device of points, {inverse.device}, got {features.device}"
        )
    if reduce != "first":
        return reduce_rows(features, inverse, voxels, reduce)
    return take_rows(features, first_positions(inverse, voxels, 1).squeeze(1), 0, False)
