"""Results from their indices, by torch's own operators, in float64 on the CPU."""

import torch

from spatial_hash import NearestNeighbors, NeighborMatrix


def lengths(offsets, metric="L2", squared=False):
    if metric == "L2" and squared:
        return offsets.square().sum(-1)
    if metric == "Linf":
        total = offsets.abs().amax(-1)
    else:
        total = torch.linalg.vector_norm(offsets, {"L1": 1, "L2": 2}[metric], -1)
    return total.square() if squared else total


def distances(result, points, queries, metric="L2", squared=False):
    index = result.index.cpu().long()
    if isinstance(result, NearestNeighbors):
        rows, columns = (index >= 0).nonzero().T
        found = lengths(points[index[rows, columns]] - queries[rows], metric, squared)
        return found.new_full(index.shape, torch.inf).index_put((rows, columns), found)
    rows = torch.repeat_interleave(result.row_splits.cpu().diff())
    return lengths(points[index] - queries[rows], metric, squared)


def vectors(pairs, positions, cell, batch=None, queries=None):
    if isinstance(pairs, NeighborMatrix):
        i, j = torch.arange(len(pairs.index))[:, None].expand_as(pairs.index), pairs.index.long()
    else:
        i, j = pairs[:2]
    kept = j.cpu() >= 0
    i, j, shifts = (each.cpu()[kept] for each in (i, j, pairs.shifts))
    found = positions[j] - (positions if queries is None else queries)[i]
    if cell is not None:
        cells = cell if batch is None or cell.dim() == 2 else cell[batch.cpu()[j]]
        found = found + (shifts.unsqueeze(-1) * cells).sum(-2)
    return found.new_zeros(pairs.vectors.shape).index_put((kept,), found)


def twin(tensor):
    """A leaf for the reference."""
    return tensor.detach().to("cpu", torch.float64, copy=True).requires_grad_()


def assert_gradients_match(found, leaves, expected, twins, upstream):
    """Within rounding of the largest gradient, and with NaN and infinities in the same places."""
    gradients = torch.autograd.grad(found, leaves, upstream.to(found))
    references = torch.autograd.grad(expected, twins, upstream.to(found).to(expected))
    for leaf, gradient, reference in zip(leaves, gradients, references, strict=True):
        assert (gradient.dtype, gradient.device) == (leaf.dtype, leaf.device)
        largest = max(reference.nan_to_num(0, 0, 0).abs().flatten().tolist(), default=0)
        tolerance = largest * max(100 * torch.finfo(found.dtype).eps, torch.finfo(leaf.dtype).eps)
        torch.testing.assert_close(
            gradient.cpu().double(), reference, rtol=0, atol=tolerance, equal_nan=True
        )
