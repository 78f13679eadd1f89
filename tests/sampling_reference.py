"""Sampling and nearest neighbours, too simple to be wrong."""

import numpy as np
import torch


def computed(points):
    """As a NumPy array, in the dtype that the library computes in."""
    points = points.detach().cpu()
    return (points if points.dtype == torch.float64 else points.float()).numpy()


def sequential_samples(points, count, start=-1, from_left=False):
    """Up to `count` samples, as a list."""
    columns = np.ascontiguousarray(computed(points).T[:: 1 if from_left else -1])
    finite = np.isfinite(columns).all(0)
    distances, samples = np.where(finite, np.inf, -1).astype(columns.dtype), []
    with np.errstate(all="ignore"):
        for _ in range(min(count, finite.sum())):
            samples.append(int(distances.argmax()) if samples or start < 0 else start)
            squared = sum(np.square(column - column[samples[-1]]) for column in columns)
            np.fmin(distances, squared, out=distances)
            distances[samples[-1]] = -1
    return samples


def samples_by_item(points, counts, batch, starts=None, from_left=False):
    """A list of indices into `points` for each item."""
    rows = []
    for item, count in enumerate(counts):
        members = (batch.cpu() == item).nonzero()[:, 0].tolist()
        start = -1 if starts is None or starts[item] < 0 else members.index(starts[item])
        own = sequential_samples(points[members], count, start, from_left)
        rows.append([members[place] for place in own])
    return rows


def padded(row, length):
    return row + [-1] * (length - len(row))


def nearest_rows(points, queries, k, batch=None, query_batch=None, norm=2, exclude_self=False):
    """For each query, lists of the nearest points and of their distances, summed from the left."""
    points, queries, rows = computed(points), computed(queries), []
    finite = np.isfinite(points).all(1)
    for number, query in enumerate(queries):
        with np.errstate(all="ignore"):
            distances = sum(np.abs(column) ** norm for column in (points - query).T)
        allowed = finite & np.isfinite(query).all()
        if batch is not None:
            allowed &= batch.cpu().numpy() == int(query_batch[number])
        if exclude_self:
            allowed[number] = False
        (members,) = allowed.nonzero()
        nearest = members[distances[members].argsort(kind="stable")[:k]]
        rows.append((nearest.tolist(), distances[nearest].tolist()))
    return rows
