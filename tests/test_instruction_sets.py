"""The CPU gives the same bits with any vector instructions. Torch's variable limits ours too."""

import sys

import pytest
import torch

import spatial_hash
from support import assert_identical, run_python


def results(inputs):
    weigh = spatial_hash.NeighborReduce(lambda offset: offset / (1 + offset.square().sum(-1, True)))
    for points in (inputs, inputs.float()):
        for radius in (0.03, 0.15):
            for metric in ("L1", "L2", "Linf"):
                yield from spatial_hash.radius_search(
                    points, radius, metric=metric, exclude_self=True, return_distances=True
                )
            yield from spatial_hash.radius_search(points, radius)
            yield from spatial_hash.neighbor_list(points, radius, torch.eye(3), half=True)
            yield from spatial_hash.voxelize(points, radius, features=points)
            yield weigh(points, radius)
    for backend in ("flat", "slab"):
        keys, found = (
            (inputs * 12).int(),
            spatial_hash.HashSet(2000, torch.int32, 3, backend=backend),
        )
        yield from found.insert(keys)
        yield from found.find(keys + 5)


@pytest.mark.parametrize("capability", ["default", "avx2"])
def test_narrower_vectors_give_the_same_bits(tmp_path, capability):
    inputs, path = torch.rand(3000, 3, dtype=torch.float64), tmp_path / "tensors.pt"
    torch.save(inputs, path)
    run_python(__file__, path, ATEN_CPU_CAPABILITY=capability)
    assert_identical(torch.load(path), list(results(inputs)))


if __name__ == "__main__":
    torch.save(list(results(torch.load(sys.argv[1]))), sys.argv[1])
