"""``ball_query``, with the signature and results of PyTorch3D."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._arguments import checked_arguments
from ..indexing import gather


class KNN(NamedTuple):
    """Up to K neighbours of each of the P1 queries of N clouds.

    Attributes:
        dists: ``[N, P1, K]``, squared distances. Padding is 0.
        idx: int64 ``[N, P1, K]``, ascending rows of the query's own cloud. Padding is -1.
        knn: ``[N, P1, K, D]``, the neighbours' coordinates, padded with 0, or None.
    """

    dists: Tensor
    idx: Tensor
    knn: Tensor | None


@checked_arguments
def ball_query(
    p1: Tensor,
    p2: Tensor,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
    K: int = 500,
    radius: float = 0.2,
    return_nn: bool = True,
    skip_points_outside_cube: bool = False,
) -> KNN:
    """Finds, for each query, the first ``K`` points of its cloud strictly closer than ``radius``.

    ``dists`` is differentiable in ``p1`` and ``p2``, and ``knn`` in ``p2``.

    Args:
        p1: the queries, ``[N, P1, D]``.
        p2: the points, ``[N, P2, D]``.
        lengths1: ``[N]``, how many leading queries of each cloud count. By default all.
        lengths2: the same for the points.
        K: the slots for each query. Further neighbours are dropped, silently.
        return_nn: whether to gather ``knn``.
        skip_points_outside_cube: unused. It is a speed hint in the original.
    """
    if p1.dim() != 3 or p2.dim() != 3 or p1.shape[0] != p2.shape[0] or p1.shape[2] != p2.shape[2]:
        raise ValueError(
            f"p1 and p2 must be [N, P1, D] and [N, P2, D], got {p1.shape} and {p2.shape}"
        )
    if K < 0:
        raise ValueError(f"K must not be negative, got {K}")
    clouds, rows, width = p2.shape
    queries, points = _flat("lengths1", p1, lengths1), _flat("lengths2", p2, lengths2)
    shape = [clouds, p1.shape[1], K]
    knn: Tensor | None = None
    # The padded search never waits for the device, but takes fewer kinds of arguments.
    if width <= 3 and 0 < K <= 65536 and 0 < abs(radius) < float("inf"):
        # The original sums the squares from left to right, and this search from right to left.
        index, _, dists, _ = torch.ops.spatial_hash._radius_knn_v2(
            points.flip(1), abs(radius), K, queries.flip(1), None, None, "L2", False, False,
            "first", True, None, 0.0, None, p2,
        )  # fmt: skip
        index, dists = index.view(shape), dists.view(shape).nan_to_num(posinf=0.0)
        if return_nn:
            knn = gather(p2.flatten(0, 1), index)
    else:
        pairs = torch.ops.spatial_hash._first_within(
            points.detach(), queries.detach(), radius, True, K, _batch(p2), _batch(p1), False
        )
        index = _padded(pairs, queries.shape[0], K).view(shape)
        neighbors = gather(p2.flatten(0, 1), index)
        knn = neighbors if return_nn else None
        real = torch.float64 if p2.dtype == torch.float64 else torch.float32
        offsets = neighbors.to(real) - p1.unsqueeze(2)
        dists = offsets.masked_fill((index < 0).unsqueeze(3), 0).square().sum(3)
    if torch.jit.is_tracing() or torch.compiler.is_compiling() or rows < 2:
        firsts = torch.arange(clouds, device=p2.device).view(clouds, 1, 1) * rows
        index = (index - firsts).clamp(min=-1)
    elif clouds > 1:
        # One kernel for the same: it keeps the sign, and so the padding.
        index = index.fmod(rows)
    return KNN(dists, index.long(), knn)


def _flat(name: str, clouds: Tensor, lengths: Tensor | None) -> Tensor:
    """All clouds' rows. Those that do not count become NaN."""
    count, rows, _ = clouds.shape
    # Before the copies below. A compiled graph must not depend on the size.
    if not torch.compiler.is_compiling() and count * rows > 1 << 30:
        raise ValueError(f"p1 and p2 must each hold at most {1 << 30} points, got {count * rows}")
    if lengths is not None:
        if lengths.dim() != 1 or lengths.shape[0] != count:
            raise ValueError(f"{name} must have shape [{count}], got {lengths.shape}")
        unused = torch.arange(rows, device=clouds.device) >= lengths.unsqueeze(1)
        clouds = clouds.masked_fill(unused.unsqueeze(2), float("nan"))
    return clouds.flatten(0, 1)


def _batch(clouds: Tensor) -> Tensor:
    """The cloud of each row of `_flat`."""
    count, rows, _ = clouds.shape
    return torch.arange(count, device=clouds.device).unsqueeze(1).expand(count, rows).flatten()


def _padded(pairs: Tensor, queries: int, width: int) -> Tensor:
    owners = pairs[0]
    columns = torch.arange(owners.shape[0], device=pairs.device) - torch.searchsorted(
        owners, owners
    )
    return pairs.new_full([queries * width], -1).scatter(0, owners * width + columns, pairs[1])
