"""A backward pass gives the same bits on each run, on CUDA under deterministic algorithms."""

import math

import pytest
import torch

from spatial_hash import gather, neighbor_list, neighbor_matrix, radius_knn, radius_search, voxelize
from support import deterministic, threads


def index_of(points):
    return (points[:, :2].detach() ** 4 * len(points)).int()


def vectors_in_three_cells(points, cell):
    batch = torch.arange(len(points), device=points.device) % 3
    return neighbor_list(points, 0.08, cell.expand(3, 3, 3), batch=batch, half=True).vectors


RESULTS = {
    "search": lambda points, _: radius_search(points, 0.05, return_distances=True).distances,
    "knn": lambda points, _: radius_knn(points, 0.05, 8, points[::2] + 0.01).distances,
    "vectors": lambda points, cell: neighbor_list(points, 0.05, cell).vectors,
    "cells": vectors_in_three_cells,
    "matrix": lambda points, cell: (
        neighbor_matrix(points, 0.05, 8, cell, queries=points[::2] + 0.01).vectors
    ),
    "voxels": lambda points, _: voxelize(points, 0.1, features=points).features,
    "gather": lambda points, _: gather(points, index_of(points).repeat(1, 4)),
}


@pytest.mark.parametrize("is_finite", [True, False], ids=["finite", "not finite"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", RESULTS)
def test_the_same_bits_on_each_run_and_thread_count(device, name, dtype, is_finite):
    inputs = [it.to(device, dtype).requires_grad_() for it in (torch.rand(20_000, 3), torch.eye(3))]
    result = RESULTS[name](*inputs)
    upstream = torch.randn_like(result) * torch.randn_like(result).mul(3).exp()
    if not is_finite:
        flat = upstream.view(-1)
        flat[5::900], flat[6::1100], flat[7::5000] = math.inf, -math.inf, math.nan
    runs = []
    for count in (1, 2, 5):
        with threads(count), deterministic(device == "cuda"):
            runs.append(torch.autograd.grad(result, inputs, upstream, True, materialize_grads=True))
    assert runs[0][0].isfinite().float().mean() > 0.5
    torch.testing.assert_close(runs[1:], runs[:-1], rtol=0, atol=0, equal_nan=True)
