"""The backward passes of voxels' features and of an embedding, at sizes of several tiles."""

import math

import pytest
import torch

from gradients.reference import assert_gradients_match, twin
from spatial_hash import HashEmbedding, voxelize

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)


@each_dtype
@pytest.mark.parametrize("reduce", ["sum", "mean", "max", "min", "first"])
@pytest.mark.parametrize("channels", [3, 16])
def test_voxelize(device, algorithms, channels, reduce, dtype):
    points = torch.randn(12_000, 3) ** 3
    points[::11] = math.nan
    # No two are equal, since torch shares the gradient among equal extremes.
    features = torch.randperm(12_000 * channels).view(-1, channels).to(device, dtype)
    voxels = voxelize(points.to(device), 0.25, features=features.requires_grad_(), reduce=reduce)
    plain, inverse = twin(features), voxels.inverse.cpu().long()
    kept = (inverse >= 0).nonzero()[:, 0]
    if reduce == "first":
        firsts = torch.full([len(voxels.counts)], 12_000)
        expected = plain[firsts.scatter_reduce(0, inverse[kept], kept, "amin")]
    else:
        name = {"max": "amax", "min": "amin"}.get(reduce, reduce)
        rows = inverse[kept].unsqueeze(1).expand(-1, channels)
        expected = plain.new_full(voxels.features.shape, -1)
        expected = expected.scatter_reduce(0, rows, plain[kept], name, include_self=False)
    upstream = torch.randn(expected.shape)
    assert_gradients_match(voxels.features, [features], expected, [plain], upstream)


@each_dtype
@pytest.mark.parametrize("channels", [2, 32])
def test_embedding(device, algorithms, channels, dtype):
    embedding = HashEmbedding(channels, 2, device=device).to(dtype)
    keys = (torch.randn(20_000, 2) ** 3).mul(3).int().to(device)
    embedding(keys[:5000])
    vectors, weight = embedding.eval()(keys), twin(embedding.weight)
    rows, is_found = (each.cpu() for each in embedding.find(keys))
    assert not is_found.all()
    upstream = torch.randn(vectors.shape).masked_fill(~is_found.unsqueeze(1), math.nan)
    upstream[0, 0], upstream[1, 1] = math.inf, math.nan
    expected = weight[rows].where(is_found.unsqueeze(1), 0)
    assert_gradients_match(vectors, [embedding.weight], expected, [weight], upstream)
