from torch import Tensor

from .register import register_fake


@register_fake("spatial_hash::_distances_backward")
def _distances_backward(
    gradient: Tensor, points: Tensor, index: Tensor, splits: Tensor | None, *options: object
) -> Tensor:
    return points.new_empty(points.shape)


@register_fake("spatial_hash::_vectors_backward")
def _vectors_backward(gradient: Tensor, i: Tensor, j: Tensor, size: int) -> Tensor:
    return gradient.new_empty(size, gradient.shape[-1])


@register_fake("spatial_hash::_cell_backward")
def _cell_backward(
    gradient: Tensor, i: Tensor, shifts: Tensor, batch: Tensor | None, size: int
) -> Tensor:
    return gradient.new_empty(size, gradient.shape[-1], gradient.shape[-1])
