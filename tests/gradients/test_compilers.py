"""Gradients through each of torch's compilers, and in a CUDA graph."""

import io

import pytest
import torch
from torch.testing import assert_close

from gradients.cases import CASES, gradients, grid, inputs, loss_of
from spatial_hash import (
    edge_index,
    gather,
    gather_sum,
    group_indices,
    neighbor_list,
    neighbor_matrix,
    radius_knn,
    radius_search,
    scatter,
    voxelize,
)
from spatial_hash.compat.open3d import FixedRadiusSearch
from support import assert_identical, needs_torchscript, no_waiting

ops = torch.ops.spatial_hash

# A grid is a module, and has tests of its own.
FUNCTIONS = [case for case in CASES if case is not grid]


class Everything(torch.nn.Module):
    def forward(self, x, y):
        return torch.cat([case(x, y).flatten() for case in FUNCTIONS])


def assert_like_eager(candidate, eager, device):
    for given in (inputs(device), inputs(device)):
        assert_close(candidate(*given), eager(*given))
        assert_close(gradients(candidate, given), gradients(eager, given))


@needs_torchscript
@pytest.mark.parametrize("case", FUNCTIONS)
def test_a_saved_script(device, case):
    loaded = torch.jit.load(io.BytesIO(torch.jit.script(case).save_to_buffer()))
    assert_like_eager(loaded, case, device)


@needs_torchscript
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_of_inputs_without_a_gradient(device):
    traced = torch.jit.trace(Everything(), inputs(device, False), check_trace=False)
    assert_like_eager(traced, Everything(), device)


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, strict):
    exported = torch.export.export(Everything(), inputs(device, strict), strict=strict)
    assert_like_eager(exported.module(), Everything(), device)


@pytest.mark.parametrize("case", CASES)
def test_compile(device, case):
    torch.compiler.reset()
    assert_like_eager(torch.compile(case, fullgraph=True, backend="aot_eager"), case, device)


def test_compiled_autograd(device):
    torch.compiler.reset()
    given = inputs(device)
    loss = loss_of(Everything())(*given)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: loss.backward(), backend="eager")()
    assert_close([it.grad for it in given], gradients(Everything(), given))


def layer(points, features):
    """A layer of message passing, whose sizes all follow the points."""
    found = radius_search(points, 0.3, return_distances=True)
    mixed = gather_sum(features, found.index, found.distances, found.row_splits)
    source, target = edge_index(found)
    messages = gather(mixed, source) - gather(mixed, target)
    return scatter(messages, target, points.shape[0], "mean") * features


def test_a_layer_compiles_once_for_any_number_of_points(device):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (50, 80, 200):
        given = [torch.rand(count, it).double().to(device).requires_grad_() for it in (3, 4)]
        with torch._dynamo.config.patch(error_on_recompile=count != 50):
            assert_close(gradients(compiled, given), gradients(layer, given))


class Indices(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.search = FixedRadiusSearch()

    def forward(self, points: torch.Tensor):
        nearest = radius_knn(points, 0.2, 4)
        return [
            edge_index(radius_search(points, 0.2)),
            edge_index(nearest),
            edge_index(neighbor_list(points, 0.2, max_pairs=2000)),
            edge_index(neighbor_matrix(points, 0.2, 4)),
            edge_index(self.search(points, points, 0.2, None, None)),
            group_indices(nearest.index[:, 1], points.shape[0], 2),
        ]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "form",
    [
        pytest.param("script", marks=needs_torchscript),
        pytest.param("trace", marks=needs_torchscript),
        "compile",
    ],
)
def test_edges_of_each_kind_of_result(device, form):
    torch.compiler.reset()
    if form == "script":
        model = torch.jit.script(Indices())
    elif form == "trace":
        model = torch.jit.trace(Indices(), torch.rand(100, 3, device=device), strict=False)
    else:
        model = torch.compile(Indices(), fullgraph=True, backend="aot_eager")
    points = torch.rand(120, 3, device=device)
    assert_identical(model(points), Indices()(points))


def operator_calls(device):
    def floats(*shape):
        return torch.rand(shape, dtype=torch.float64, device=device, requires_grad=True)

    points, cell = floats(9, 3), (torch.eye(3, device=device) + floats(2, 3, 3) / 9).detach()
    index = torch.randint(-1, 9, [5, 4], device=device)
    flat, splits = index.flatten(), torch.tensor([0, 7, 7, 20], device=device)
    batch, shifts = torch.arange(9, device=device) % 2, torch.ones_like(flat).int().repeat(3, 1).T
    sources = ops._scatter(floats(5, 4, 3), index, 9, "max")[1]
    options = None, None, "L2", True, False
    box, queries = (cell.requires_grad_(), [1], None, batch), (floats(4, 3), batch[:4])
    return {
        "_gather": (points, index, 0.5, True),
        "_scatter": (floats(5, 4, 3), index, 9, "max"),
        "_scatter_backward": (points, index, sources, "max"),
        "_gather_sum": (points, flat, floats(20), splits),
        "_gather_sum_transposed": (floats(5, 2), index, floats(5, 4), None, 9),
        "_pair_dots": (points, index, floats(5, 3), None),
        "_group_indices": (flat, 9, 2),
        "_edge_index": (flat.abs(), splits),
        "_edge_index_padded": (index, None),
        "_distances_backward": (floats(20), points, flat, splits, "L2", False),
        "_vectors_backward": (floats(20, 3), flat, flat.flip(0), 9),
        "_cell_backward": (floats(20, 3), flat.abs(), shifts, batch, 2),
        "_radius_search_v2": (points, 0.5, None, *options, True, False, "index", torch.int32),
        "_radius_knn_v2": (points, 9.0, 2, floats(4, 3), *options, "nearest", False),
        "_neighbor_list_v2": (points, 0.6, *box, False, None, *queries, "index", None, None),
        "_neighbor_matrix": (points, 0.6, 3, *box, *queries),
    }


@pytest.mark.parametrize("name", operator_calls("cpu"))
def test_opcheck(device, name):
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    # The last check adds all results to the first in place, which fails if that is an index.
    checks += [] if name.endswith(("_v2", "_matrix")) else ["test_aot_dispatch_dynamic"]
    operator = getattr(ops, name).default
    torch.library.opcheck(operator, operator_calls(device)[name], test_utils=checks)


@pytest.mark.caching_allocator
def test_a_training_step_replays_in_a_cuda_graph(cuda, algorithms):
    def step(points, features, cell):
        nearest = radius_knn(points, 0.1, 8)
        mixed = gather_sum(features, nearest.index, nearest.distances.clamp(max=1))
        farthest = nearest.index[:, -1]
        results = [
            gather(mixed, group_indices(farthest, 3000, 2)),
            scatter(mixed, farthest, 3000, "max"),
            scatter(points.float(), farthest, 3000, "mean"),
            radius_knn(points, 0.1, 4, points[:5] + 0.01).distances.clamp(max=1),
            neighbor_list(points, 0.1, cell, max_pairs=50_000).vectors,
            neighbor_list(points, 0.1, cell, max_pairs=900, queries=points[:50] / 2).vectors,
            neighbor_matrix(points, 0.1, 8, cell, queries=points[:50] / 2).vectors,
        ]
        loss = sum(result.sin().sum() for result in results)
        return [*results, *torch.autograd.grad(loss, [points, features, cell])]

    def fresh():
        tensors = torch.rand(3000, 3), torch.rand(3000, 8), torch.eye(3) + torch.rand(3, 3) / 9
        return [it.to(cuda, torch.float64).requires_grad_() for it in tensors]

    step(*fresh())
    given, graph = fresh(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(*given)
    for new in (fresh(), fresh()):
        for old, values in zip(given, new, strict=True):
            old.detach().copy_(values.detach())
        graph.replay()
        with no_waiting():
            expected = step(*new)
        assert_close(captured, expected)


def test_only_the_forward_pass_waits(cuda, algorithms):
    points = torch.rand(3000, 3, device=cuda, requires_grad=True)
    found, voxels = radius_search(points, 0.1, return_distances=True), voxelize(points, 0.1)
    pairs = neighbor_list(points, 0.1, torch.eye(3, device=cuda))
    with no_waiting():
        source, target = edge_index(found)
        results = [
            gather_sum(points, found.index, found.distances, found.row_splits),
            scatter(gather(points, source), target, 3000),
            scatter(points, voxels.inverse, len(voxels.counts), "mean"),
            pairs.vectors,
        ]
        sum(result.square().sum() for result in results).backward()
    assert points.grad.isfinite().all() and points.grad.ne(0).any()
