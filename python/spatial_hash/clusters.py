"""Clustering points by density."""

import torch
from torch import Tensor

from ._arguments import checked_arguments
from .periodic import axis_flags


@checked_arguments
def dbscan(
    points: Tensor,
    radius: float,
    min_points: int = 1,
    batch: Tensor | None = None,
    cell: Tensor | None = None,
    pbc: bool | int | list[bool] | tuple[bool, bool, bool] | Tensor = True,
) -> Tensor:
    """Labels the clusters that neighbours within ``radius`` form, as scikit-learn's DBSCAN does.

    A core point has ``min_points`` neighbours or more, itself included, and neighbouring core
    points share a cluster. Any other point joins the lowest cluster that reaches it. The call
    stores no pair and never waits, so it can be captured in a CUDA graph.

    Args:
        points: ``[N, D]``, as in :func:`radius_search`.
        radius: positive and finite. A point exactly that far is a neighbour, unless in a ``cell``.
        min_points: at least 1, which gives the connected components.
        batch: an integer for each point, in any order. A cluster's points share it.
        cell: a periodic box, as in :func:`neighbor_list`. On CUDA, a bad cell or position gives
            labels of -2.
        pbc: which axes of ``cell`` are periodic.

    Returns:
        int32 ``[N]``. Clusters are numbered from 0 by their lowest core point, across the batch.
        Noise is -1, as is a point with NaN or infinity.
    """
    flags, pbc_tensor = axis_flags(pbc)
    labels: Tensor = torch.ops.spatial_hash._dbscan(
        points, radius, min_points, batch, cell, flags, pbc_tensor
    )
    return labels
