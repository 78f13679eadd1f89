"""Grouping points into voxels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._arguments import checked_arguments
from .indexing import first_positions, reduce_rows, take_rows

# TorchScript tells all of these apart.
Bounds = (
    tuple[list[float], list[float]]
    | tuple[list[int], list[int]]
    | tuple[tuple[float, float], tuple[float, float]]
    | tuple[tuple[float, float, float], tuple[float, float, float]]
    | tuple[tuple[int, int], tuple[int, int]]
    | tuple[tuple[int, int, int], tuple[int, int, int]]
    | list[list[float]]
    | Tensor
)


class Voxels(NamedTuple):
    """The V occupied voxels of N points, in order of first appearance.

    Attributes:
        coords: int32 ``[V, D]``. Voxel ``c`` spans ``c * voxel_size`` to ``(c + 1) * voxel_size``,
            from the low corner of any ``bounds``.
        batch: int32 ``[V]``, each voxel's batch item. Empty without ``batch``.
        inverse: int32 ``[N]``, each point's voxel, or -1 if it is in none.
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
    bounds: Bounds | None = None,
    max_voxels: int | None = None,
) -> Voxels:
    """Groups points by ``floor(points / voxel_size)``, and reduces each group's features.

    The result is the same, bit for bit, on every run and device. Its size depends on the data, so
    on CUDA the call waits for the device, once, unless there is ``max_voxels``.

    Args:
        points: ``[N, D]`` with D of 1 to 3. The division is in their dtype, or in float32 for half
            types, and exact for integers. A point with NaN or infinity is in no voxel. A coordinate
            beyond int32 raises.
        voxel_size: a positive number, or one for each axis. For integer points it is whole.
        batch: an integer for each point, within int32, in any order. A voxel's points share it.
        features: ``[N, ...]`` of any real dtype. Pass ``points`` to get the centroids.
        reduce: ``"mean"``, ``"sum"``, ``"max"``, ``"min"`` or ``"first"``. All are differentiable
            in ``features``; of equal extremes, the first point gets the gradient. The dtype is
            kept, except that integers have a float32 mean and an int64 sum.
        bounds: ``(low, high)``, each D finite numbers, whole for integer points. Points outside
            ``low <= p < high`` are in no voxel, and ``coords`` is
            ``floor((p - low) / voxel_size)``, both in the points' dtype.
        max_voxels: fixes V, so that nothing waits. Points of later voxels, or of one beyond int32,
            are in none. Spare rows are zeros: ``counts[-1] > 0`` means that some may be dropped.
    """
    if reduce not in ["mean", "sum", "max", "min", "first"]:
        raise ValueError(f'reduce must be "mean", "sum", "max", "min" or "first", got "{reduce}"')
    # The operator reduces floats itself, which saves a short training step a tenth of its time.
    floats: Tensor | None = None
    if features is not None:
        _check_features(features, points)
        if features.is_floating_point() and reduce != "first":
            floats = features if features.element_size() >= 4 else features.float()
    sizes = _per_axis(voxel_size)
    low: list[float] | None = None
    high: list[float] | None = None
    if bounds is not None:
        corners = _corners(bounds)
        if len(corners) != 2:
            raise ValueError(f"bounds must be (low, high), got {corners}")
        low, high = corners[0], corners[1]
    if max_voxels is None:
        results = torch.ops.spatial_hash._voxelize_v2(
            points, sizes, batch, low, high, floats, reduce
        )
    else:
        results = torch.ops.spatial_hash._voxelize_fixed(
            points, sizes, batch, low, high, floats, reduce, max_voxels
        )
    coords, items, inverse, counts, reduced, _, _ = results
    if features is not None:
        if floats is None:
            reduced = _reduce(features, inverse, counts.shape[0], reduce)
        elif features.element_size() < 4:
            reduced = reduced.to(features.dtype)
    return Voxels(coords, items, inverse, counts, reduced)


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


def _corners(bounds: Any) -> list[list[float]]:
    if not torch.jit.is_scripting():
        return [_per_axis(corner) for corner in bounds]
    if isinstance(bounds, Tensor):
        return [_per_axis(corner) for corner in bounds.unbind()]
    if torch.jit.isinstance(bounds, list[list[float]]):
        return [_per_axis(corner) for corner in bounds]
    if torch.jit.isinstance(bounds, tuple[list[int], list[int]]):
        return [_per_axis(bounds[0]), _per_axis(bounds[1])]
    if torch.jit.isinstance(bounds, tuple[list[float], list[float]]):
        return [bounds[0], bounds[1]]
    if torch.jit.isinstance(bounds, tuple[tuple[float, float], tuple[float, float]]):
        return [list(bounds[0]), list(bounds[1])]
    if torch.jit.isinstance(bounds, tuple[tuple[int, int], tuple[int, int]]):
        return [_per_axis(list(bounds[0])), _per_axis(list(bounds[1]))]
    if torch.jit.isinstance(bounds, tuple[tuple[int, int, int], tuple[int, int, int]]):
        return [_per_axis(list(bounds[0])), _per_axis(list(bounds[1]))]
    assert torch.jit.isinstance(
        bounds, tuple[tuple[float, float, float], tuple[float, float, float]]
    )
    return [list(bounds[0]), list(bounds[1])]


def _check_features(features: Tensor, points: Tensor) -> None:
    if points.dim() == 2 and (features.dim() == 0 or features.shape[0] != points.shape[0]):
        raise ValueError(
            f"features must have {points.shape[0]} rows, like points, got {features.shape}"
        )
    if features.is_complex():
        raise TypeError(f"features must be real, got {features.dtype}")


def _reduce(features: Tensor, inverse: Tensor, voxels: int, reduce: str) -> Tensor:
    if features.device != inverse.device:
        raise RuntimeError(
            f"features must be on the device of points, {inverse.device}, got {features.device}"
        )
    if reduce != "first":
        return reduce_rows(features, inverse, voxels, reduce)
    return take_rows(features, first_positions(inverse, voxels, 1).squeeze(1), 0, False)
