"""The checks and reductions of `chamfer_distance`. Errors hold the words of the original's."""

from typing import Any

import torch
from torch import Tensor


def check_reductions(batch_reduction: str | None, point_reduction: str | None) -> None:
    if batch_reduction is not None and batch_reduction not in ["mean", "sum"]:
        raise ValueError(
            f'batch_reduction must be one of ["mean", "sum"] or None, got {batch_reduction}'
        )
    if point_reduction is not None and point_reduction not in ["mean", "sum", "max"]:
        raise ValueError(
            f'point_reduction must be one of ["mean", "sum", "max"] or None, got {point_reduction}'
        )
    if point_reduction is None and batch_reduction is not None:
        raise ValueError(
            f"batch_reduction must be None if point_reduction is None, got {batch_reduction}"
        )


def unpacked(
    name: str, clouds: Any, lengths: Tensor | None, normals: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """A `Pointclouds` brings its own lengths and normals."""
    if isinstance(clouds, Tensor):
        return clouds, lengths, normals
    if not hasattr(clouds, "points_padded"):
        raise ValueError(
            f"{name} must be among Pointclouds objects or torch.Tensor, got {type(clouds).__name__}"
        )
    return clouds.points_padded(), clouds.num_points_per_cloud(), clouds.normals_padded()


def check_clouds(
    x: Tensor, y: Tensor, x_normals: Tensor | None, y_normals: Tensor | None, weights: Tensor | None
) -> None:
    if x.dim() != 3 or y.dim() != 3 or x.shape[0] != y.shape[0] or x.shape[2] != y.shape[2]:
        raise ValueError(
            f"x and y must be [N, P1, D] and [N, P2, D], got {x.shape} and {y.shape}. "
            "Expected points to be of shape (N, P, D)"
        )
    _check_normals("x_normals", x, x_normals)
    _check_normals("y_normals", y, y_normals)
    if weights is not None:
        if weights.dim() != 1 or weights.shape[0] != x.shape[0]:
            raise ValueError(f"weights must be of shape [{x.shape[0]}], got {weights.shape}")
        if weights.is_cpu and not torch.compiler.is_compiling() and not bool((weights >= 0).all()):
            raise ValueError(f"weights must not be negative, got {weights}")


def _check_normals(name: str, clouds: Tensor, normals: Tensor | None) -> None:
    if normals is not None and (normals.dim() != 3 or normals.shape[:2] != clouds.shape[:2]):
        raise ValueError(
            f"{name} must have a row for each point, {clouds.shape}, got {normals.shape}. "
            "Expected normals to be of shape (N, P, 3)"
        )


def reduced(
    losses: Tensor,
    clouds: Tensor,
    lengths: Tensor | None,
    weights: Tensor | None,
    reductions: tuple[str | None, str | None],
) -> Tensor:
    """Reduces a loss for each point, 0 past the lengths, over the points and then the clouds.

    Maxima stay one for each cloud, since the two directions are compared first.
    """
    (count, rows, _), (of_points, of_clouds) = clouds.shape, reductions
    if of_points is not None and of_clouds is not None and weights is None:
        # One step, since on a GPU a small loss's time is mostly that of queueing its backward pass.
        if of_points == "sum" and of_clouds == "sum":
            return losses.sum()
        if of_points == "mean" and of_clouds == "mean" and lengths is None and count * rows > 0:
            return losses.mean()
    losses = losses.view(count, rows)
    if weights is not None:
        losses = losses * weights.unsqueeze(1)
    if of_points is None:
        return losses
    if of_points == "max":
        return losses.max(1).values if rows > 0 else losses.sum(1)
    losses = losses.sum(1)
    if of_points == "mean" and rows > 0:
        losses = losses / rows if lengths is None else losses / lengths.long().clamp(1, rows)
    return over_clouds(losses, weights, of_clouds)


def over_clouds(losses: Tensor, weights: Tensor | None, reduction: str | None) -> Tensor:
    if reduction is None:
        return losses
    if reduction == "sum" or losses.shape[0] == 0:
        return losses.sum()
    if weights is None:
        return losses.mean()
    total = weights.sum()
    return losses.sum() / total.where(total != 0, 1)
