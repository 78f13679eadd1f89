"""What searches are compared with: brute force, and Open3D's own outputs."""

from types import SimpleNamespace

import numpy as np
import torch

OPEN3D_CASES = [
    "batch_empty_items",
    "duplicates",
    "far_f32",
    "far_f64",
    "lattice_exact",
    "lattice_missed_f32",
    "lattice_missed_f64",
    "max_size",
    "missed_minimal",
    "negative_l1",
    "negative_linf",
    "tiny_tables",
    "uniform_f32",
    "uniform_f64",
]


def load_open3d_case(data, name, device):
    """The file's scalars and tensors. The splits of batch items stay on the CPU."""
    case = SimpleNamespace()
    for field, array in np.load(data / "open3d" / f"search_{name}.npz").items():
        on_host = field in ("points_row_splits", "queries_row_splits", "hash_table_splits")
        place = "cpu" if on_host else device
        setattr(case, field, torch.from_numpy(array).to(place) if array.ndim else array.item())
    return case


def splits_of(lengths):
    return torch.tensor([0, *lengths]).cumsum(0)


def measures(points, queries, metric):
    """`[Q, N]`: distances, or for L2 their squares, in the contract's arithmetic."""
    real = torch.float64 if points.dtype == torch.float64 else torch.float32
    points, queries = (
        torch.nn.functional.pad(cloud.detach().cpu().to(real), (0, 3 - cloud.shape[1]))
        for cloud in (points, queries)
    )
    x, y, z = ((points[:, axis] - queries[:, axis, None]).abs() for axis in range(3))
    if metric == "Linf":
        return x.maximum(y).maximum(z)
    return x * x + (y * y + z * z) if metric == "L2" else x + (y + z)


def within_radius(
    points,
    radius,
    queries=None,
    batch=None,
    query_batch=None,
    metric="L2",
    inclusive=True,
    exclude_self=False,
    point_radii=None,
    rows=slice(None),
):
    """For those rows of the queries, `[Q, N]` each: the measures, and which are of neighbours."""
    if queries is None:
        queries, query_batch = points, batch
    rows = torch.arange(len(queries))[rows]
    queries = queries.cpu()[rows]
    measure = measures(points, queries, metric)
    radius = torch.as_tensor(radius, dtype=torch.float64).cpu().to(measure.dtype)
    radius = radius[rows, None] if radius.numel() != 1 else radius
    if point_radii is not None:
        radius = radius + point_radii.cpu().to(measure.dtype)
    limit = radius * radius if metric == "L2" else radius
    within = measure <= limit if inclusive else (measure < limit) | radius.isposinf()
    within &= radius >= 0
    within &= points.isfinite().all(1).cpu() & queries.isfinite().all(1)[:, None]
    if batch is not None:
        within &= batch.cpu() == query_batch.cpu()[rows, None]
    if exclude_self:
        within[torch.arange(len(rows)), rows] = False
    return measure, within


def distances_of(measure, metric, squared):
    if metric == "L2" and not squared:
        # NumPy's root is correctly rounded.
        return torch.from_numpy(np.sqrt(measure.numpy()))
    return measure * measure if metric != "L2" and squared else measure


def brute_nearest(points, radius, k, metric="L2", squared=False, keep="nearest", **options):
    """What `radius_knn` must give, but with an int64 index."""
    measure, within = within_radius(points, radius, metric=metric, **options)
    # NaN sorts last.
    rank = measure if keep == "nearest" else torch.zeros_like(measure)
    index = rank.where(within, torch.nan).argsort(dim=1, stable=True)[:, :k]
    kept, padding = within.gather(1, index), (0, k - index.shape[1])
    distances = distances_of(measure.gather(1, index), metric, squared).where(kept, torch.inf)
    return (
        torch.nn.functional.pad(index.where(kept, -1), padding, value=-1),
        kept.sum(1).int(),
        torch.nn.functional.pad(distances, padding, value=torch.inf),
        within.sum(1) > k,
    )


def brute_force(
    points,
    radius,
    queries=None,
    batch=None,
    query_batch=None,
    metric="L2",
    inclusive=True,
    exclude_self=False,
    squared=False,
    sort="index",
    point_radii=None,
):
    """What `radius_search` must give: the index, the row splits and the distances."""
    measure, within = within_radius(
        points, radius, queries, batch, query_batch, metric, inclusive, exclude_self, point_radii
    )
    query, index = within.nonzero().unbind(1)
    measure = measure[query, index]
    if sort == "distance":
        order = torch.from_numpy(np.lexsort((measure, query)))
        index, measure = index[order], measure[order]
    return index, splits_of(within.sum(1).tolist()), distances_of(measure, metric, squared)


def by_index(index, row_splits, distances):
    """A neighbour list on the CPU, with each row ascending."""
    index, row_splits, distances = index.cpu().long(), row_splits.cpu(), distances.detach().cpu()
    order = (torch.repeat_interleave(row_splits.diff()) << 32 | index).argsort()
    return index[order], row_splits, distances[order] if len(distances) else distances
