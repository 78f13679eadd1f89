"""Sampling and the point networks' drop-ins, in torch's compilers."""

import pytest
import torch

from spatial_hash import farthest_points
from spatial_hash.compat.open3d import KNNSearch, RadiusSearch
from spatial_hash.compat.pytorch3d import chamfer_distance, knn_points, sample_farthest_points
from spatial_hash.compat.torch_cluster import fps, grid_cluster, knn, knn_graph, nearest
from support import needs_torchscript

ops = torch.ops.spatial_hash


class TorchCluster(torch.nn.Module):
    def forward(self, points, batch):
        ratios, ptr = torch.linspace(0.2, 0.4, 2), torch.arange(3) * 9
        return [
            farthest_points(points, 5),
            farthest_points(points, 5, batch),
            farthest_points(points, 5, batch, 2, batch[:1] - 1),
            knn(points, points * 0.9, 3, batch, batch, cosine=True),
            knn_graph(points.repeat(1, 2), 3, batch),
            nearest(points, points * 0.9, batch, batch),
            fps(points, random_start=False),
            fps(points, batch, ratios, False),
            fps(points, None, 0.3, False, ptr=[0, 9, 20]),
            fps(points, None, ratios, False, ptr=ptr),
            grid_cluster(points, torch.full([3], 0.3)),
        ]


class PyTorch3D(torch.nn.Module):
    def forward(self, points, batch):
        x, lengths = torch.stack([points, points.square()]), batch[:2] + 20
        samples, idx = sample_farthest_points(x, lengths, 6)
        wide = knn_points(samples.repeat(1, 1, 2), x.repeat(1, 1, 2), K=3, return_nn=True)
        loss, _ = chamfer_distance(x, samples + 0.1, lengths)
        return [
            loss + wide.dists.sum(),
            idx,
            wide.idx,
            sample_farthest_points(x, K=[2, 3])[1],
            sample_farthest_points(x, K=lengths)[1],
        ]


class Open3D(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.knn, self.within = KNNSearch("L1", True, True), RadiusSearch("L2", True, True, True)

    def forward(self, points, batch):
        splits = (torch.arange(3) * 9).where(torch.arange(3) < 2, points.shape[0])
        a, b, c = self.knn(points, points, 3, splits, splits)
        d, e, f = self.within(points, points, points[:, 0])
        return [a, b, c, d, e, f]


JOBS = pytest.mark.parametrize("job", [TorchCluster, PyTorch3D, Open3D])


def assert_agrees(model, job, device, count):
    points = torch.rand(count, 3, device=device, requires_grad=True)
    batch = torch.arange(count, device=device) * 2 // count
    found, expected = model(points, batch), job()(points, batch)
    torch.testing.assert_close(found, expected)
    if expected[0].requires_grad:
        torch.testing.assert_close(
            *(torch.autograd.grad(it[0], points) for it in (found, expected))
        )


@needs_torchscript
@JOBS
def test_script(device, job, tmp_path):
    torch.jit.script(job()).save(tmp_path / "model.pt")
    scripted = torch.jit.load(tmp_path / "model.pt")
    for count in (50, 41):
        assert_agrees(scripted, job, device, count)


@JOBS
def test_compiles_once_for_any_number_of_points(device, job):
    torch.compiler.reset()
    # The others have no backward pass to trace.
    backend = "aot_eager" if job is PyTorch3D else "eager"
    compiled = torch.compile(job(), fullgraph=True, dynamic=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for count in (50, 41):
            assert_agrees(compiled, job, device, count)


def test_fakes(device):
    points, batch = torch.rand(30, 5, device=device), torch.arange(30, device=device) % 2
    narrow, splits = points[:, :3], torch.tensor([0, 10, 30])
    for operator, arguments in [
        (ops._farthest_points, (narrow, 4, None, 1, None)),
        (ops._farthest_points, (narrow, 4, batch, 3, None)),
        (ops._farthest_points_of_items, (narrow, 4, batch, batch[:2])),
        (ops._farthest_rows, (points, batch, splits.to(device), 30, batch[:1])),
        (ops._nearest_rows, (points.half(), points[:4], 3, None, None, 2, "L1", False)),
        (ops._items_of_splits, (narrow, narrow, splits, splits)),
    ]:
        torch.library.opcheck(
            operator.default, arguments, test_utils=["test_schema", "test_faketensor"]
        )
