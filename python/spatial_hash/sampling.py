"""Choosing points that cover a cloud evenly."""

import torch
from torch import Tensor

from ._arguments import checked_arguments


@checked_arguments
def farthest_points(
    points: Tensor,
    count: int,
    batch: Tensor | None = None,
    batch_size: int | None = None,
    start: Tensor | None = None,
) -> Tensor:
    """Farthest point sampling, with exactly the samples of the sequential method.

    After ``start``, each sample is the unpicked finite point whose squared distance to the nearest
    sample is greatest, the lowest index among equals. So no sample repeats, and a shorter result is
    the beginning of a longer one. The call waits for the GPU only for a ``batch`` without a
    ``batch_size``; otherwise it can be captured in a CUDA graph.

    Args:
        points: ``[N, D]``, as in :func:`radius_search`.
        count: the samples of each item, 0 or more.
        batch: each point's item, from 0 to B - 1, in any order.
        batch_size: B. By default one more than the highest item.
        start: integers ``[B]``, or ``[1]`` without a batch: each item's first sample, as an index
            into ``points``. With -1, the default, that is the item's first finite point.

    Returns:
        int32 indices into ``points``, ``[count]`` or with ``batch`` ``[B, count]``, in the order
        picked. They are padded with -1 where an item runs out of finite points.

    An item outside 0 to B - 1, or a start that is no finite point of its item, raises on the CPU
    and is a device-side assertion on CUDA.
    """
    if batch is not None and batch_size is None:
        samples: Tensor = torch.ops.spatial_hash._farthest_points_of_items(
            points, count, batch, start
        )
    else:
        items = 1 if batch_size is None else batch_size
        samples = torch.ops.spatial_hash._farthest_points(points, count, batch, items, start)
    return samples
