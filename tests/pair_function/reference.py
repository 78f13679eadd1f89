"""What `NeighborReduce` is compared with: `torch.vmap` over listed pairs."""

import torch

from spatial_hash import edge_index, neighbor_list, radius_search


def listed(function, reduce="sum"):
    """A function with the module's arguments. It always gives a list."""

    def call(
        points,
        radius,
        queries=None,
        values=(),
        query_values=(),
        params=(),
        cell=None,
        pbc=True,
        exclude_self=False,
        **batches,
    ):
        centres = points if queries is None else queries
        if cell is None:
            j, i = edge_index(
                radius_search(points, radius, queries, exclude_self=exclude_self, **batches)
            )
            offsets = points[j] - centres[i]
        else:
            batch = batches.get("batch" if queries is None else "query_batch")
            if queries is None and not exclude_self:
                queries, batches = points, batches | {"query_batch": batch}
            pairs = neighbor_list(points, radius, cell, pbc, queries=queries, **batches)
            i, j, boxes = pairs.i, pairs.j, cell[batch[pairs.i]] if cell.dim() == 3 else cell
            offsets = points[j] - centres[i] + (pairs.shifts[:, :, None] * boxes).sum(1)
        rows = [offsets, *(each[i] for each in query_values), *(each[j] for each in values)]
        terms = torch.vmap(lambda *row: function(*row, *params))(*rows)
        return [reduced(each, i, len(centres), reduce) for each in as_list(terms)]

    return call


def as_list(results):
    return [results] if torch.is_tensor(results) else list(results)


def reduced(terms, rows, count, reduce):
    kind = terms.dtype
    if not terms.is_floating_point():
        kind = {"sum": torch.int64, "mean": torch.float32}.get(reduce, kind)
        terms = terms.double()
    rows = rows.view(-1, *[1] * (terms.dim() - 1)).expand_as(terms)
    name = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    start = terms.new_full((count, *terms.shape[1:]), 0.123)
    is_empty = torch.ones_like(start, dtype=torch.bool).scatter(0, rows, False)
    return (
        start.scatter_reduce(0, rows, terms, name, include_self=False)
        .masked_fill(is_empty, 0)
        .to(kind)
    )


def with_two_derivatives(call, arguments, orders=2):
    """The results, the gradients of a mix of them, and the gradients of a mix of those."""
    leaves = [
        it
        for it in torch.utils._pytree.tree_leaves(arguments)
        if torch.is_tensor(it) and it.requires_grad
    ]
    found = [as_list(call(**arguments))]
    for _ in range(orders):
        tracked = [each for each in found[-1] if each.requires_grad]
        # Not linear, so that the gradient from upstream has one too.
        terms = [
            (it + torch.arange(it.numel(), device=it.device).view(it.shape)).sin().sum()
            for it in tracked
        ]
        loss = sum(terms) + sum(0 * leaf.nan_to_num().sum() for leaf in leaves)
        found.append(list(torch.autograd.grad(loss, leaves, create_graph=True)))
    return found
