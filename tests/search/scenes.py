"""Clouds that trouble a tree or a grid, and a check of capped rows against brute force."""

import torch

from neighbor_reference import brute_nearest


def _replaced(points, share, value):
    return points.where(torch.rand(len(points), 1) >= share, value)


# Each is made of uniform points in the unit cube.
SCENES = {
    "uniform": lambda points: points,
    "lattice": lambda points: (points * 8).floor() / 8,
    "a third at the origin": lambda points: _replaced(points, 1 / 3, 0),
    "far outliers": lambda points: _replaced(points, 0.003, points * 1e9),
    "two scales": lambda points: _replaced(points, 0.5, points * 1e-6),
    "line": lambda points: points[:, :1] * torch.ones_like(points),
    "sorted": lambda points: points[points[:, 0].argsort()],
    "half not finite": lambda points: _replaced(_replaced(points, 0.4, torch.nan), 0.1, torch.inf),
}


def scene(name, count, device, dims=3, dtype=torch.float32):
    return SCENES[name](torch.rand(count, dims, dtype=dtype)).to(device)


def assert_rows(found, points, radius, k, most_rows=None, **options):
    """Every bit of `found`, or of some rows that are spread over it."""
    rows = slice(None, None, len(found.index) // most_rows + 1 if most_rows else 1)
    expected = brute_nearest(points, radius, k, rows=rows, **options)
    for name, ours, theirs in zip(found._fields, found, expected, strict=True):
        assert torch.equal(ours[rows].cpu().to(theirs.dtype), theirs), name
