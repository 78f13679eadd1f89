"""Neighbours and samples as the originals define them: of any width, summed from the left."""

import torch
from torch import Tensor


def nearest_rows(
    points: Tensor,
    queries: Tensor | None,
    k: int,
    batch: Tensor | None = None,
    query_batch: Tensor | None = None,
    clouds: Tensor | None = None,
    metric: str = "L2",
    pads_distances: bool = False,
) -> tuple[Tensor, Tensor]:
    """`index` and distances as in `knn`, squared for L2. Without queries, each point's others.

    In place of batch vectors, points and queries may each be `len(clouds)` clouds of one size. Only
    with `pads_distances` is their padding defined, as that of `knn_points`.
    """
    skips_own, count = queries is None, 1 if clouds is None else max(clouds.shape[0], 1)
    # A GPU scans a small cloud in less time than it takes to build a tree.
    is_small = points.is_cuda and batch is None and k <= 32 and points.shape[0] <= 4096 * count
    if points.shape[1] > 3 or is_small:
        if queries is None:
            queries, query_batch = points, batch
        index, distances = torch.ops.spatial_hash._nearest_rows(
            points, queries, k, batch, query_batch, count, metric, skips_own
        )
        return index, distances
    # This search sums from the right.
    flipped = None if queries is None else queries.flip(1)
    index, _, distances, _ = torch.ops.spatial_hash._radius_knn_v2(
        points.flip(1), float("inf"), k, flipped, batch, query_batch, metric, True, skips_own,
        "nearest", metric == "L2", None, 0.0, None, clouds,
    )  # fmt: skip
    if queries is not None and pads_distances:
        # NaN for a query that is not finite, and otherwise 0.
        padding = (queries.detach() * 0).sum(1, keepdim=True).abs()
        distances = distances.where(index >= 0, padding)
    return index, distances


def slots_for(k: int, points: Tensor) -> int:
    """`k`, less what would be padding. A compiled graph must not depend on the number of points."""
    if isinstance(k, int) and not torch.compiler.is_compiling() and k > points.shape[0]:
        return max(points.shape[0], 1)
    return k


def farthest_rows(
    points: Tensor, batch: Tensor | None, counts: Tensor, total: int, random_start: bool
) -> Tensor:
    """int32 `[total]`: `counts[b]` slots for each item in turn. Unused slots hold -1."""
    splits = torch.cat([counts.new_zeros([1]), counts.cumsum(0)])
    seed = torch.randint(1 << 62, [1], device=points.device) if random_start else None
    samples: Tensor = torch.ops.spatial_hash._farthest_rows(
        points.detach(), batch, splits, total, seed
    )
    return samples
