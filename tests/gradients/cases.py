"""A small function of two float tensors for each result that has a gradient."""

import pytest
import torch

from spatial_hash import (
    HashGrid,
    gather,
    gather_sum,
    neighbor_list,
    neighbor_matrix,
    radius_knn,
    radius_search,
    scatter,
    voxelize,
)
from spatial_hash.compat.pytorch3d import ball_query


def padded(like: torch.Tensor):
    """`[3, 3]`, with padding, a row that is named often, and rows that never are."""
    return torch.tensor([[4, -1, 1], [-1, -1, -1], [1, 1, 0]], device=like.device)


# Each takes `x` of shape [9, 3] and `y` of shape [3, 3].


def search(x: torch.Tensor, y: torch.Tensor):
    return radius_search(x, 0.7, return_distances=True, sort="index").distances * y[0, 0]


def knn(x: torch.Tensor, y: torch.Tensor):
    return radius_knn(x, 0.7, 5, y, metric="Linf", squared=True).distances.clamp(max=9)


def few_queries(x: torch.Tensor, y: torch.Tensor):
    """The backward pass keeps only the neighbours of so large a cloud."""
    cloud = torch.cat([x, x.new_full([100, 3], 9)])
    return radius_knn(cloud, 0.7, 3, y).distances.clamp(max=9)


def grid(x: torch.Tensor, y: torch.Tensor):
    built = HashGrid()
    built.build(x, 0.9)
    return built.search(0.9, y, metric="L1", return_distances=True, squared=True).distances


def ball(x: torch.Tensor, y: torch.Tensor):
    return ball_query(y[None], x[None], K=5, radius=0.7).dists


def vectors(x: torch.Tensor, y: torch.Tensor):
    return neighbor_list(x, 0.45, 0.1 * y + torch.eye(3, device=y.device)).vectors


def cells(x: torch.Tensor, y: torch.Tensor):
    cell = 0.1 * torch.stack([y, -y]) + torch.eye(3, device=y.device)
    batch = torch.arange(9, device=x.device) % 2
    return neighbor_list(x, 0.6, cell, batch=batch, half=True, max_pairs=25).vectors


def probes(x: torch.Tensor, y: torch.Tensor):
    cell = 0.1 * x[:3] + torch.eye(3, device=y.device)
    return neighbor_list(x, 0.6, cell, queries=y, sort="distance").vectors


def matrices(x: torch.Tensor, y: torch.Tensor):
    cell = 0.1 * torch.stack([y, -y]) + torch.eye(3, device=y.device)
    batch = torch.arange(9, device=x.device) % 2
    of_queries = neighbor_matrix(x, 0.6, 4, cell, True, batch, y, batch[1:4])
    return torch.cat([neighbor_matrix(x, 0.45, 4, cell[0]).vectors, of_queries.vectors])


def voxels(x: torch.Tensor, y: torch.Tensor):
    return torch.cat([voxelize(x, 0.6, None, x @ y, how).features for how in ["mean", "first"]])


def gathered(x: torch.Tensor, y: torch.Tensor):
    return gather(x, padded(x), 2.5) * y


def scattered(x: torch.Tensor, y: torch.Tensor):
    values = x.view(3, 3, 3) * y
    return torch.cat([scatter(values, padded(x), 6, how) for how in ["sum", "mean", "max", "min"]])


def summed(x: torch.Tensor, y: torch.Tensor):
    return gather_sum(x, padded(x), y)


def summed_by_splits(x: torch.Tensor, y: torch.Tensor):
    index, splits = padded(x).flatten(), torch.tensor([0, 2, 2, 7, 9], device=x.device)
    return gather_sum(x, index, y.flatten(), splits) * gather_sum(x, index, None, splits)


# These never wait for the device, and their shapes are fixed.
FIXED = [knn, few_queries, ball, cells, matrices, gathered, scattered, summed, summed_by_splits]
CASES = [search, grid, vectors, probes, voxels, *FIXED]

each_case = pytest.mark.parametrize("case", CASES)


def inputs(device, requires_grad=True):
    return tuple(
        torch.rand(rows, 3, dtype=torch.float64).to(device).requires_grad_(requires_grad)
        for rows in (9, 3)
    )


def loss_of(case):
    """Every derivative of it is other than 0."""
    return lambda x, y: case(x, y).sin().sum()


def gradients(function, given, create_graph=False):
    return torch.autograd.grad(loss_of(function)(*given), given, create_graph=create_graph)
