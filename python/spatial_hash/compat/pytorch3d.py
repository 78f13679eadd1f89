"""PyTorch3D's searches, sampling and chamfer loss, with its signatures and results."""

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._arguments import checked_arguments
from ..indexing import gather
from . import _chamfer
from ._wide import farthest_rows, nearest_rows

# A tensor or a pair of them. TorchScript gets only the first, so its callers refine no union.
if TYPE_CHECKING:
    Loss = Any
else:
    Loss = Tensor


class KNN(NamedTuple):
    """Up to K neighbours of each of the P1 queries of N clouds.

    Attributes:
        dists: ``[N, P1, K]``, squared distances. Padding is 0.
        idx: int64 ``[N, P1, K]``, rows of the query's own cloud. Padding is -1 from
            :func:`ball_query`, and 0 from :func:`knn_points`.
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


@checked_arguments
def knn_points(
    p1: Tensor,
    p2: Tensor,
    lengths1: Tensor | None = None,
    lengths2: Tensor | None = None,
    norm: int = 2,
    K: int = 1,
    version: int = -1,
    return_nn: bool = False,
    return_sorted: bool = True,
) -> KNN:
    """Finds, for each query, the ``K`` nearest points of its cloud, by distance and then index.

    ``dists`` is differentiable in ``p1`` and ``p2``. It and ``idx`` are padded with 0, and a query
    that is not finite has NaN. Clouds and lengths are as in :func:`ball_query`.

    Args:
        norm: 2 for squared distances, or 1 for sums of magnitudes.
        K: from 0 to 65,536.
        version: unused, as is ``return_sorted``.
        return_nn: whether to gather ``knn``, as :func:`knn_gather` does.
    """
    if p1.dim() != 3 or p2.dim() != 3 or p1.shape[0] != p2.shape[0] or p1.shape[2] != p2.shape[2]:
        raise ValueError(
            f"p1 and p2 must be [N, P1, D] and [N, P2, D], got {p1.shape} and {p2.shape}"
        )
    _check_alike("p1", p1, "p2", p2)
    if not 0 <= K <= 65536:
        raise ValueError(f"K must be from 0 to 65536, got {K}")
    queries, points = _flat("lengths1", p1, lengths1), _flat("lengths2", p2, lengths2)
    shape = [p1.shape[0], p1.shape[1], max(K, 1)]
    dists, index = _nearest(queries, points, p1, lengths1, norm, max(K, 1))
    dists, idx = dists.view(shape), _local(index.view(shape), p2)
    if K == 0:
        dists, idx = dists[:, :, :0], idx[:, :, :0]
    return KNN(dists, idx, knn_gather(p2, idx, lengths2) if return_nn else None)


@checked_arguments
def knn_gather(x: Tensor, idx: Tensor, lengths: Tensor | None = None) -> Tensor:
    """Reads ``x`` ``[N, M, U]`` at ``idx`` ``[N, L, K]``, and gives ``[N, L, K, U]``.

    Slot ``k`` is zeros where ``k >= lengths[n]``, by default ``M``. It is differentiable in ``x``.
    """
    if x.dim() != 3 or idx.dim() != 3 or x.shape[0] != idx.shape[0]:
        raise ValueError(
            f"x and idx must be [N, M, U] and [N, L, K], got {x.shape} and {idx.shape}"
        )
    clouds, rows, width = x.shape
    if rows == 0:
        # The sum keeps the result in the graph.
        return x.sum(1, dtype=x.dtype)[:, None, None].repeat(1, idx.shape[1], idx.shape[2], 1)
    flat = idx.flatten(1).long().unsqueeze(2).expand(-1, -1, width)
    found = x.gather(1, flat).view(clouds, idx.shape[1], idx.shape[2], width)
    slots = torch.arange(idx.shape[2], device=x.device)
    if lengths is None:
        return found.masked_fill((slots >= rows).unsqueeze(1), 0)
    _check_lengths("lengths", x, lengths, False)
    return found.masked_fill(slots.unsqueeze(1) >= lengths[:, None, None, None], 0)


@checked_arguments
def sample_farthest_points(
    points: Tensor,
    lengths: Tensor | None = None,
    K: int | list[int] | Tensor = 50,
    random_start_point: bool = False,
) -> tuple[Tensor, Tensor]:
    """Farthest point sampling of each cloud, as in :func:`spatial_hash.farthest_points`.

    Args:
        points: ``[N, P, D]``.
        lengths: ``[N]``, how many leading points of each cloud count. By default all.
        K: the samples of every cloud, or of each. Only a tensor makes the call wait for the GPU.
        random_start_point: starts at a random finite point, which ``torch.manual_seed`` repeats,
            and otherwise at the first.

    Returns:
        The samples ``[N, max K, D]``, padded with 0 and differentiable in ``points``, and their
        int64 rows ``[N, max K]``, padded with -1.
    """
    if points.dim() != 3:
        raise ValueError(f"points must have shape [N, P, D], got {points.shape}")
    _check_lengths("lengths", points, lengths, True)
    clouds = points.shape[0]
    if not torch.jit.is_scripting():
        K = _plain_counts(K)
    wanted: Tensor | None = None
    if isinstance(K, Tensor):
        if K.is_floating_point() or K.dim() != 1 or K.shape[0] != clouds:
            raise ValueError(f"K must be an integer for each of {clouds} clouds, got {K}")
        if not torch.compiler.is_compiling() and bool((K < 0).any()):
            raise ValueError(f"K must not be negative, got {K}")
        wanted, most = K.to(points.device), int(K.max().clamp(min=0).item()) if clouds > 0 else 0
    elif isinstance(K, list):
        if len(K) != clouds or (clouds > 0 and min(K) < 0):
            raise ValueError(f"K must be a count for each of {clouds} clouds, got {K}")
        # From pageable memory this copy does not wait, and is safe.
        wanted = torch.tensor(K).to(points.device, non_blocking=True)
        most = max(K) if clouds > 0 else 0
    else:
        if K < 0:
            raise ValueError(f"K must not be negative, got {K}")
        most = K
    counts = torch.full([clouds], most, dtype=torch.int64, device=points.device)
    rows, batch = _flat("lengths", points, lengths), None if clouds == 1 else _batch(points)
    index = farthest_rows(rows, batch, counts, clouds * most, random_start_point).view(clouds, most)
    if wanted is not None:
        index = index.where(torch.arange(most, device=points.device) < wanted.unsqueeze(1), -1)
    samples = gather(points.flatten(0, 1), index)
    idx = _local(index, points).where(index >= 0, -1)
    return samples if samples.dtype == torch.float64 else samples.float(), idx


@checked_arguments
def chamfer_distance(
    x: Tensor,
    y: Tensor,
    x_lengths: Tensor | None = None,
    y_lengths: Tensor | None = None,
    x_normals: Tensor | None = None,
    y_normals: Tensor | None = None,
    weights: Tensor | None = None,
    batch_reduction: str | None = "mean",
    point_reduction: str | None = "mean",
    norm: int = 2,
    single_directional: bool = False,
    abs_cosine: bool = True,
) -> tuple[Loss, Loss | None]:
    """The distance from each point to the nearest of the other cloud, reduced to a loss.

    Args:
        x: ``[N, P1, D]``. In eager mode also a ``Pointclouds``, which brings lengths and normals.
        y: ``[N, P2, D]``, likewise.
        x_lengths: ``[N]``, how many leading points of each cloud count. So is ``y_lengths``.
        x_normals: ``[N, P1, D]``. With ``y_normals``, they give the second loss.
        weights: ``[N]``, not negative.
        batch_reduction: ``"mean"``, ``"sum"``, or ``None`` for ``[N]``.
        point_reduction: ``"mean"``, ``"sum"`` or ``"max"``. ``None`` needs the same
            ``batch_reduction``, and gives the pair ``([N, P1], [N, P2])`` outside TorchScript.
        norm: as in :func:`knn_points`.
        single_directional: only from ``x`` to ``y``.
        abs_cosine: whether opposite normals count as equal.

    Returns:
        The loss, and that of the normals or ``None``: 1 minus the cosine to the nearest one's.
    """
    _chamfer.check_reductions(batch_reduction, point_reduction)
    if not torch.jit.is_scripting():
        x, x_lengths, x_normals = _chamfer.unpacked("x", x, x_lengths, x_normals)
        y, y_lengths, y_normals = _chamfer.unpacked("y", y, y_lengths, y_normals)
    _chamfer.check_clouds(x, y, x_normals, y_normals, weights)
    _check_alike("x", x, "y", y)
    _check_lengths("x_lengths", x, x_lengths, True)
    _check_lengths("y_lengths", y, y_lengths, True)
    rows_x, rows_y = _flat("x_lengths", x, x_lengths), _flat("y_lengths", y, y_lengths)
    reductions = point_reduction, batch_reduction
    loss, index = _nearest(rows_x, rows_y, x, x_lengths, norm, 1)
    loss = _chamfer.reduced(loss, x, x_lengths, weights, reductions)
    of_normals: Tensor | None = None
    is_max = point_reduction is not None and point_reduction == "max"
    if x_normals is not None and y_normals is not None:
        if is_max:
            raise ValueError('point_reduction must not be "max" with normals')
        misfits = _misfits(x_normals, y_normals, index, x_lengths, abs_cosine)
        of_normals = _chamfer.reduced(misfits, x, x_lengths, weights, reductions)
    if not single_directional:
        back, index = _nearest(rows_y, rows_x, y, y_lengths, norm, 1)
        back = _chamfer.reduced(back, y, y_lengths, weights, reductions)
        others: Tensor | None = None
        if x_normals is not None and y_normals is not None:
            misfits = _misfits(y_normals, x_normals, index, y_lengths, abs_cosine)
            others = _chamfer.reduced(misfits, y, y_lengths, weights, reductions)
        if point_reduction is None:
            if not torch.jit.is_scripting():
                return (loss, back), None if others is None else (of_normals, others)
            raise ValueError("point_reduction must not be None in TorchScript, for two directions")
        loss = loss.maximum(back) if is_max else loss + back
        if of_normals is not None and others is not None:
            of_normals = of_normals + others
    return _chamfer.over_clouds(loss, weights, batch_reduction) if is_max else loss, of_normals


def _nearest(
    queries: Tensor, points: Tensor, clouds: Tensor, lengths: Tensor | None, norm: int, k: int
) -> tuple[Tensor, Tensor]:
    """`dists`, and rows of `points` or -1: both `[N * P1, k]`. `queries` are rows of `clouds`."""
    if norm not in [1, 2]:
        raise ValueError(f"norm must be 1 or 2, got {norm}. Support for 1 or 2 norm.")
    metric = "L2" if norm == 2 else "L1"
    index, dists = nearest_rows(points, queries, k, None, None, clouds.detach(), metric, True)
    if lengths is not None:
        dists = dists.masked_fill(_unused(clouds.shape[1], lengths).view(-1, 1), 0)
    return dists, index


def _misfits(
    normals: Tensor, others: Tensor, index: Tensor, lengths: Tensor | None, abs_cosine: bool
) -> Tensor:
    """The loss of each normal, against the one of `others` that `index` names."""
    nearest = gather(others.flatten(0, 1), index.view(normals.shape[:2]))
    unused = None if lengths is None else _unused(normals.shape[1], lengths)
    if unused is not None:
        normals = normals.masked_fill(unused.unsqueeze(2), 0)
    cosines = torch.cosine_similarity(normals, nearest, dim=2, eps=1e-6)
    misfits = 1 - (cosines.abs() if abs_cosine else cosines)
    return misfits if unused is None else misfits.masked_fill(unused, 0)


def _local(index: Tensor, clouds: Tensor) -> Tensor:
    """Rows within their own clouds, as int64, and 0 for padding."""
    return index.clamp(min=0).long() % max(clouds.shape[1], 1)


def _unused(rows: int, lengths: Tensor) -> Tensor:
    return torch.arange(rows, device=lengths.device) >= lengths.unsqueeze(1)


def _check_alike(name: str, clouds: Tensor, other_name: str, other: Tensor) -> None:
    if not clouds.is_floating_point() or clouds.shape[2] == 0:
        raise ValueError(f"{name} must be points of floats, got {clouds.dtype} {clouds.shape}")
    # Half types are computed in float32, and so may meet it.
    is_double = clouds.dtype == torch.float64
    if not other.is_floating_point() or is_double != (other.dtype == torch.float64):
        raise ValueError(f"{other_name} must be {clouds.dtype}, like {name}, got {other.dtype}")
    if other.device != clouds.device:
        raise ValueError(
            f"{other_name} must be on {clouds.device}, like {name}, got {other.device}"
        )


def _check_lengths(name: str, clouds: Tensor, lengths: Tensor | None, of_values: bool) -> None:
    if lengths is None:
        return
    count, rows, _ = clouds.shape
    if lengths.dim() != 1 or lengths.shape[0] != count:
        raise ValueError(
            f"{name} must have shape [{count}], got {lengths.shape}. "
            "Expected lengths to be of shape (N,)"
        )
    if lengths.device != clouds.device:
        raise ValueError(
            f"{name} must be on the clouds' device, {clouds.device}, got {lengths.device}"
        )
    is_free = of_values and lengths.is_cpu and not torch.compiler.is_compiling()
    if is_free and bool((lengths.long() > rows).any()):
        raise ValueError(
            f"{name} must be at most {rows}, got {lengths}. A length value was too long"
        )


def _plain_counts(counts: Any) -> Any:
    """A tuple or a NumPy array as a list, which must hold whole numbers."""
    counts = counts.tolist() if isinstance(counts, np.ndarray) else counts
    if not isinstance(counts, list | tuple):
        return counts
    if any(isinstance(count, float) for count in counts):
        raise ValueError(f"K must hold integers, got {counts}")
    return list(counts)


def _flat(name: str, clouds: Tensor, lengths: Tensor | None) -> Tensor:
    """All clouds' rows. Those that do not count become NaN."""
    count, rows, _ = clouds.shape
    # Before the copies below. A compiled graph must not depend on the size.
    if not torch.compiler.is_compiling() and count * rows > 1 << 30:
        raise ValueError(f"p1 and p2 must each hold at most {1 << 30} points, got {count * rows}")
    if lengths is not None:
        _check_lengths(name, clouds, lengths, False)
        clouds = clouds.masked_fill(_unused(rows, lengths).unsqueeze(2), float("nan"))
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
