"""Periodic systems to test on, and their pairs by brute force."""

import functools
import itertools
import math

import numpy as np
import torch

from support import assert_same


def pairs_in_one_cell(positions, queries, cutoff, cell, pbc):
    """Tries, for each query and atom, every shift around the one that brings them closest."""
    duals = np.linalg.pinv(cell * pbc[:, None]) * pbc
    spans = np.floor(cutoff * np.linalg.norm(duals, axis=0) + 0.51).astype(int) * pbc
    around = np.array(list(itertools.product(*[range(-span, span + 1) for span in spans])))
    apart = positions[None] - queries[:, None]
    shifts = around - np.rint(apart @ duals)[:, :, None]
    vectors = apart[:, :, None] + shifts @ cell
    i, j, image = np.nonzero(np.einsum("...a,...a", vectors, vectors) < cutoff**2)
    return i, j, shifts[i, j, image].astype(int), vectors[i, j, image]


def brute_pairs(
    positions, cutoff, cell=None, pbc=True, batch=None, queries=None, query_batch=None, own=False
):
    """`i`, `j`, shifts and float64 vectors, by index. `own` pairs each atom with itself."""
    if queries is None:
        queries, query_batch = positions, batch
    else:
        own = True
    dims = positions.shape[1]
    cell, pbc = (torch.eye(dims), False) if cell is None else (cell, pbc)
    cell, pbc = cell.detach().cpu().double().numpy(), torch.as_tensor(pbc).cpu().numpy()
    clouds = [cloud.detach().cpu().double().numpy() for cloud in (positions, queries)]
    batches = [
        np.zeros(len(cloud), int) if items is None else items.cpu().numpy()
        for cloud, items in zip(clouds, (batch, query_batch), strict=True)
    ]
    finite = [np.isfinite(cloud).all(1) for cloud in clouds]
    found = []
    for item in np.unique(batches[1]):
        atoms, rows = (np.flatnonzero((batches[n] == item) & finite[n]) for n in (0, 1))
        basis = cell[item] if cell.ndim == 3 else cell
        flags = np.broadcast_to(pbc[item] if pbc.ndim == 2 else pbc, dims)
        i, j, *rest = pairs_in_one_cell(clouds[0][atoms], clouds[1][rows], cutoff, basis, flags)
        found.append((rows[i], atoms[j], *rest))
    pairs = [torch.from_numpy(np.concatenate(part)) for part in zip(*found, strict=True)]
    return in_order(select(pairs, (pairs[0] != pairs[1]) | pairs[2].any(1) | own), "index")


def select(pairs, which):
    return [part[which] for part in pairs]


def in_order(pairs, sort):
    i, j, shifts, vectors = pairs = [part.detach().cpu() for part in pairs[:4]]
    lengths = [vectors.square().sum(1)] if sort == "distance" else []
    keys = [*shifts.flip(1).T, j, *lengths, i]
    return select(pairs, torch.from_numpy(np.lexsort([key.numpy() for key in keys])))


def halved(pairs):
    i, j, shifts, _ = pairs
    leading = (shifts.sign() * 3 ** torch.arange(shifts.shape[1]).flip(0)).sum(1)
    return select(pairs, (i < j) | ((i == j) & (leading > 0)))


def assert_list(found, expected, sort):
    """That a whole list has the expected pairs, in as much order as `sort` promises."""
    assert found.count == len(found.i) == len(expected[0])
    assert sort is None or (found.i.diff() >= 0).all()
    found = in_order(found, "index") if sort in (None, "i") else found
    expected = in_order(expected, sort) if sort == "distance" else expected
    assert_same(found[:3], expected[:3])
    torch.testing.assert_close(found[3].cpu(), expected[3].to(found[3].dtype))


def as_matrix(pairs, rows, k):
    """What `neighbor_matrix` must give."""
    i, j, shifts, vectors = in_order(pairs, "distance")
    counts = i.bincount(minlength=rows)
    column = torch.arange(len(i)) - (counts.cumsum(0) - counts)[i]
    kept, matrices = column < k, []
    for part, padding in [(j, -1), (shifts, 0), (vectors, 0)]:
        matrices.append(part.new_full((rows, k, *part.shape[1:]), padding))
        matrices[-1][i[kept], column[kept]] = part[kept]
    return *matrices, counts.clamp(max=k), counts > k


def assert_matrix(found, pairs, rows, k):
    index, shifts, vectors, counts, truncated = as_matrix(pairs, rows, k)
    assert_same([*found[:2], *found[3:]], [index, shifts, counts, truncated])
    torch.testing.assert_close(found.vectors.cpu(), vectors.to(found.vectors.dtype))


def brute_labels(i, j, count, min_points):
    """DBSCAN, given all pairs, each point's with itself too."""
    is_core = i.bincount(minlength=count) >= min_points
    i, j = i[is_core[j]], j[is_core[j]]
    lowest, before = torch.arange(count).where(is_core, count), None
    while before is None or not torch.equal(lowest, before):
        before, lowest = lowest, lowest.scatter_reduce(0, i, lowest[j], "amin")
    return lowest.unique(return_inverse=True)[1].where(lowest < count, -1)


def on(device, arguments):
    return {name: it.to(device) if torch.is_tensor(it) else it for name, it in arguments.items()}


def crystals(sizes, dims=3, step=None, dtype=torch.float64, query_count=40):
    """A shuffled batch of skewed cells, each given as (atoms, side), with atoms outside them too.

    With a `step` that is a power of two, lengths are exact and many are equal.
    """

    def rounded(tensor, step):
        return (tensor if step is None else (tensor / step).round() * step).to(dtype)

    counts, sides = (torch.tensor(column) for column in zip(*sizes, strict=True))
    skews = (torch.rand(len(sizes), dims, dims).double() * 0.4 - 0.2) * (1 - torch.eye(dims))
    cell = rounded(sides[:, None, None] * (torch.eye(dims) + skews), step and step / 8)
    batch = torch.repeat_interleave(counts)[torch.randperm(int(counts.sum()))]
    query_batch = torch.randint(len(sizes), (query_count,))
    positions, queries = (
        rounded(((torch.rand(len(it), 1, dims).double() * 3 - 1) @ cell[it].double())[:, 0], step)
        for it in (batch, query_batch)
    )
    queries[:3], query_batch[:3] = positions[:3], batch[:3]
    queries[3, 0] = math.inf
    system = {"positions": positions, "cutoff": 1.0, "cell": cell, "batch": batch}
    return system, {"queries": queries, "query_batch": query_batch}


def single(system, queries, **changes):
    """The only item of a batch, with no batch."""
    system = {**system, "cell": system["cell"][0], "batch": None, **changes}
    return system, {"queries": queries["queries"]}


def with_lost_atoms(system, queries):
    system["positions"][[5, 11, 12], [0, -1, 0]] = torch.tensor([math.nan, math.inf, -math.inf]).to(
        system["positions"]
    )
    return system, queries


def partly_open():
    system, queries = crystals([(60, 1.5), (90, 2.75)] * 4, step=0.25, dtype=torch.float32)
    system["pbc"] = torch.tensor(list(itertools.product([True, False], repeat=3)))
    system["cell"][:4] *= system["pbc"][:4, :, None]
    return system, queries


def cubic_lattice():
    system, queries = single(*crystals([(216, 6.0)], step=0.5), cutoff=2.25)
    sites = torch.cartesian_prod(*[torch.arange(6).double()] * 3)[torch.randperm(216)]
    return {**system, "positions": sites - 2, "cell": 6 * torch.eye(3).double()}, queries


# The cutoff is 1, unless stated. Cells under 2.5 cutoffs across take a path of their own.
SCENES = {
    "one large cell": lambda: with_lost_atoms(*single(*crystals([(500, 4.0)]))),
    "one small cell": lambda: single(*crystals([(9, 0.6)], step=0.25, dtype=torch.float32)),
    "cubic lattice": cubic_lattice,
    "no cell": lambda: single(*crystals([(500, 2.0)], step=0.25), cell=None),
    "slab": lambda: single(*crystals([(200, 1.6)], dtype=torch.float32), pbc=[True, False, True]),
    "small and large cells": lambda: with_lost_atoms(
        *crystals(
            [(50, 1.9), (300, 4.0), (0, 2.0), (1, 0.7), (70, 2.4), (33, 2.7), (130, 1.2), (3, 9.0)],
            step=0.125,
            dtype=torch.float32,
        )
    ),
    "each axis open or not": partly_open,
    "two dimensions": lambda: crystals([(150, 6.0), (9, 0.5), (40, 2.0)], dims=2, step=0.125),
    "one dimension": lambda: crystals([(150, 40.0), (4, 0.25), (30, 2.0)], dims=1, step=0.125),
    "a tiny cell among large ones": lambda: crystals(
        [(200, 5.0), (1, 0.0625), (150, 4.0), (200, 6.0)], step=1 / 64, query_count=6
    ),
    # Rows of about 20, 50, 100, 200, 1,000 and 3,000 pairs.
    "rows of every length": lambda: crystals(
        [(40, 2.0), (40, 1.5), (24, 1.0), (20, 0.75), (10, 0.35), (6, 0.2)], step=1 / 16
    ),
    "many atoms": lambda: crystals(
        [(50, 2.25), (120, 4.0)] * 100, step=0.25, dtype=torch.float32, query_count=16_500
    ),
}


@functools.cache
def scene(name):
    """A system and its queries, as arguments on the CPU, and the pairs without and with them."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        system, queries = SCENES[name]()
    return system, queries, brute_pairs(**system), brute_pairs(**system, **queries)
