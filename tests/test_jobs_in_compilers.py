"""Voxels, periodic boxes, counts, clusters and the drop-ins, in torch's compilers."""

import pytest
import torch

from spatial_hash import (
    dbscan,
    neighbor_list,
    neighbor_matrix,
    radius_count,
    radius_knn,
    radius_search,
    voxelize,
)
from spatial_hash.compat.open3d import FixedRadiusSearch
from spatial_hash.compat.pytorch3d import ball_query
from spatial_hash.compat.torch_cluster import radius, radius_graph
from support import needs_torchscript, run_python

ops = torch.ops.spatial_hash


class Voxelize(torch.nn.Module):
    def forward(self, points, batch):
        mean = voxelize(points, 0.25, batch, points)
        highest = voxelize(points, [0.5, 0.25, 1.0], None, points, "max")
        first = voxelize(points, (0.5, 0.25, 1.0), None, points, "first")
        counts = voxelize(points, 1).counts
        return [mean.features, highest.features, first.features, mean.coords, mean.batch, counts]


class Periodic(torch.nn.Module):
    def forward(self, points, batch):
        cells = points[:6].view(2, 3, 3) * 0.2 + torch.eye(3, device=points.device)
        ragged = neighbor_list(points, 0.3, cells, [True, False, True], batch)
        fixed = neighbor_list(points, 0.3, cells[0], half=True, max_pairs=2000)
        slab = neighbor_list(points, 0.3, cells[0], (True, True, False))
        return [ragged.vectors, fixed.vectors, ragged.i, ragged.shifts, fixed.j, slab.count]


class RowsAndClusters(torch.nn.Module):
    def forward(self, points, batch):
        cells = points[:6].view(2, 3, 3) * 0.2 + torch.eye(3, device=points.device)
        queries, flags = points[::2] * 0.9, points[:2] > 0.3
        matrix = neighbor_matrix(points, 0.3, 5, cells, flags, batch, queries, batch[::2])
        probed = neighbor_list(points, 0.3, cells[0], queries=queries, sort="distance")
        table = torch.eye(2, device=points.device) + 0.2
        typed = neighbor_list(points, 0.3, sort="index", types=batch, type_cutoffs=table)
        return [
            matrix.vectors,
            probed.vectors,
            matrix.index,
            matrix.shifts,
            matrix.counts,
            matrix.truncated,
            neighbor_matrix(points, 0.3, 5).index,
            typed.j,
            radius_count(points, 0.3, queries, metric="L1"),
            radius_count(points, 0.3, None, batch, cell=cells, pbc=[True, False, True]),
            dbscan(points, 0.15),
            dbscan(points, 0.2, 3, batch, cells, (True, True, False)),
        ]


class DropIns(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.search = FixedRadiusSearch(return_distances=True, index_dtype=torch.int64)

    def forward(self, points, batch):
        wide = torch.cat([points, points], dim=1)
        narrow_balls = ball_query(points[None], points[None] * 0.9, K=4)
        wide_balls = ball_query(wide[None], wide[None] * 0.9, K=4, return_nn=False)
        index, _, distances = self.search(points, points, 0.2)
        pairs, edges = radius(wide, wide, 0.4, batch, batch), radius_graph(points, 0.3, batch)
        return [
            narrow_balls.dists,
            wide_balls.dists,
            wide_balls.idx,
            index,
            distances,
            pairs,
            edges,
        ]


JOBS = [Voxelize, Periodic, RowsAndClusters, DropIns]


def inputs(device, count=100):
    points = torch.rand(count, 3, device=device, requires_grad=True)
    return points, torch.randint(2, (count,), device=device)


def results_and_gradient(model, points, batch):
    results = model(points, batch)
    loss = sum(result.square().sum() for result in results[:2])
    return results, torch.autograd.grad(loss, points)


def assert_agrees(model, job, given):
    expected = results_and_gradient(job(), *given)
    torch.testing.assert_close(results_and_gradient(model, *given), expected, atol=1e-4, rtol=1e-4)


@needs_torchscript
@pytest.mark.parametrize("job", JOBS)
def test_script(device, job):
    scripted = torch.jit.script(job())
    # Later calls run an optimized graph.
    for count in (100, 50, 100):
        assert_agrees(scripted, job, inputs(device, count))


@needs_torchscript
def test_saved_scripts_run_in_a_new_process(device, tmp_path):
    given = inputs(device)
    torch.save(given, tmp_path / "inputs.pt")
    for number, job in enumerate(JOBS):
        torch.jit.script(job()).save(tmp_path / f"{number}.pt")
    program = """if True:
        import os, sys, torch, spatial_hash
        os.chdir(sys.argv[1])
        given = torch.load("inputs.pt")
        torch.save([torch.jit.load(f"{n}.pt")(*given) for n in range(4)], "results.pt")"""
    run_python("-c", program, tmp_path)
    torch.testing.assert_close(torch.load(tmp_path / "results.pt"), [job()(*given) for job in JOBS])


@pytest.mark.parametrize("job", JOBS)
def test_compiles_once_for_any_number_of_points(device, job):
    torch.compiler.reset()
    compiled = torch.compile(job(), fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for count in (100, 77):
            assert_agrees(compiled, job, inputs(device, count))


def test_export_for_any_number_of_points(device):
    count = 2 * torch.export.Dim("half_count", min=4, max=1000)
    exported = torch.export.export(
        RowsAndClusters(), inputs(device), dynamic_shapes=[{0: count}] * 2
    )
    assert_agrees(exported.module(), RowsAndClusters, inputs(device, 60))


def test_inductor(device):
    def step(points):
        centroids = voxelize(points, 0.2, features=points).features
        return neighbor_list(centroids, 0.3, torch.eye(3, device=device)).vectors

    torch.compiler.reset()
    points = torch.rand(100, 3, device=device)
    torch.testing.assert_close(torch.compile(step, fullgraph=True)(points), step(points))


def test_opcheck(device):
    points, batch = (tensor.detach() for tensor in inputs(device, 30))
    cell = torch.eye(3, device=device)
    box = cell, [1], None, batch
    for operator, arguments in [
        (ops._voxelize, (points, [0.3], batch)),
        (ops._voxelize, (points, [0.3], None)),
        (ops._voxelize_v2, (points, [0.3], batch, None, None, points, "max")),
        (ops._voxelize_fixed, (points, [0.3], None, [0.0] * 3, [1.0] * 3, None, "sum", 9)),
        (
            ops._kernel_map,
            (torch.arange(9, device=device)[:, None], [3], [2], [0], [1], None, False),
        ),
        (ops._cell_corners, (points, batch)),
        (ops._voxelize_features, (points, batch.int(), 2, "mean")),
        (ops._voxelize_features, (points, batch.int(), 2, "min")),
        (ops._neighbor_list, (points, 0.4, cell, [1], None, batch, False, None)),
        (ops._neighbor_list, (points.half(), 0.4, None, [1], None, None, True, 50)),
        (ops._neighbor_list_v2, (points, 0.4, *box, True, 50, None, None, "i", batch, cell)),
        (ops._neighbor_matrix, (points.half(), 0.4, 3, *box, None, None)),
        (ops._radius_count, (points, 0.4, points[:7], None, None, "L2", True, False, *box[:3])),
        (ops._radius_count, (points, 0.4, None, batch, None, "L1", True, True, None, [1], None)),
        (ops._dbscan, (points, 0.2, 2, batch, *box[:3])),
        (ops._dbscan, (points.double(), 0.2, 1, None, None, [1], None)),
        (ops._first_within, (points, None, 0.4, False, 5, batch, None, True)),
    ]:
        torch.library.opcheck(operator.default, arguments)


class Energy(torch.nn.Module):
    def __init__(self, job):
        super().__init__()
        self.job = job

    def forward(self, points):
        return self.job(points).square().sum()


DIFFERENTIABLE = {
    "neighbor_list": lambda x: neighbor_list(x, 1.0, 4 * torch.eye(3, device=x.device)).vectors,
    "neighbor_matrix": lambda x: neighbor_matrix(x, 1.0, 2).vectors,
    "radius_search": lambda x: radius_search(x, 1.0, return_distances=True).distances,
    "radius_knn": lambda x: radius_knn(x, 1.0, 2).distances,
    "voxelize": lambda x: voxelize(x, 1.0, None, x).features,
    "ball_query": lambda x: ball_query(x[None], x[None], K=2, radius=1.0).dists,
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "way", ["forward mode", "export", pytest.param("trace", marks=needs_torchscript)]
)
@pytest.mark.parametrize("job", DIFFERENTIABLE)
def test_derivatives_need_no_requires_grad_at_the_time_of_the_call(device, job, way):
    points = torch.tensor([[0.0, 0, 0], [0.5, 0, 0]], device=device)
    energy = Energy(DIFFERENTIABLE[job])
    if way == "forward mode":
        gradient = torch.func.jacfwd(energy)(points)
    else:
        is_export = way == "export"
        recorded = (
            torch.export.export(energy, (points,)).module()
            if is_export
            else torch.jit.trace(energy, points)
        )
        (gradient,) = torch.autograd.grad(recorded(points.requires_grad_()), points)
    # Of the squared mean; of two fourth powers of the distance; otherwise of two squares of it.
    expected = {"voxelize": [0.25, 0.25], "ball_query": [-1, 1]}.get(job, [-2, 2])
    assert gradient[:, 0].tolist() == expected


def test_masked_padding_leaves_the_stress_finite(device):
    points = torch.tensor([[0.25, 0, 0], [3.75, 0, 0]], device=device)
    cell = (4 * torch.eye(3, device=device)).requires_grad_()
    pairs = neighbor_list(points, 1.0, cell, max_pairs=4)
    (1 / pairs.vectors.square().sum(1))[pairs.i >= 0].sum().backward()
    assert cell.grad.tolist() == [[-32, 0, 0], [0, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    "job",
    [
        lambda points: radius_knn(points, 2.0, 3).distances,
        lambda points: neighbor_list(points, 0.5, max_pairs=200).vectors,
        lambda points: neighbor_matrix(points, 0.5, 3, queries=points[:4] / 2).vectors,
        lambda points: ball_query(points[None], points[None], K=3, radius=0.5).dists,
    ],
    ids=["radius_knn", "neighbor_list", "neighbor_matrix", "ball_query"],
)
def test_gradients_pass_through_vmap(device, job):
    clouds = torch.rand(2, 12, 3, device=device, requires_grad=True)
    mapped, looped = torch.vmap(job)(clouds), torch.stack([job(cloud) for cloud in clouds])
    torch.testing.assert_close(
        *(torch.autograd.grad(each.square().sum(), clouds) for each in (mapped, looped))
    )


def test_torchs_private_test_for_batched_tensors_still_tells_them():
    is_batched, answers = torch._C._functorch.is_batchedtensor, []
    plain = torch.ones(2, 3, requires_grad=True)
    torch.vmap(lambda row: answers.extend(map(is_batched, [row, row + 1, plain])) or row)(plain)
    assert answers == [True, True, False]
