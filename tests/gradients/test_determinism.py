"""A backward pass gives the same bits on each run, on CUDA under deterministic algorithms."""

import math

import pytest
import torch

from spatial_hash import (
    HashEmbedding,
    gather,
    neighbor_list,
    neighbor_matrix,
    radius_knn,
    radius_search,
    voxelize,
)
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


@pytest.mark.parametrize("grow", [True, False])
@pytest.mark.parametrize("count", [300, 30_000])
def test_an_embedding_of_few_rows_gets_the_same_gradient_on_each_run(device, count, grow):
    embedding = HashEmbedding(4, 1, capacity=16, grow=grow, device=device)
    vectors = embedding(torch.randint(5, (count, 1), dtype=torch.int32, device=device))
    upstream = torch.randn_like(vectors) * torch.randn_like(vectors).mul(3).exp()
    with deterministic(True):
        runs = [torch.autograd.grad(vectors, embedding.weight, upstream, True) for _ in range(20)]
    assert runs[0][0].count_nonzero() == 5 * 4
    torch.testing.assert_close(runs[1:], runs[:-1], rtol=0, atol=0)
