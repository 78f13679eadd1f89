import contextlib
import copy
import io
import math
import pickle

import pytest
import torch
import torch.distributed.checkpoint as checkpoint
from torch.optim.swa_utils import AveragedModel

from search.scenes import assert_rows, scene
from spatial_hash import PointTree, knn
from support import assert_identical, needs_torchscript, run_saved_script

ops = torch.ops.spatial_hash


def built(points, batch=None):
    tree = PointTree()
    tree.build(points, batch)
    return tree


def test_rebuilds_and_searches_with_any_radius(device):
    tree = PointTree()
    with pytest.raises(RuntimeError, match="the tree has no points yet"):
        tree.knn(1)
    for count, dims, dtype in [
        (1500, 3, torch.float32),
        (0, 3, torch.float32),
        (64, 2, torch.half),
    ]:
        points, queries = (scene("lattice", n, device, dims).to(dtype) for n in (count, 30))
        tree.build(points)
        assert_identical(tree.knn(5, exclude_self=True), knn(points, 5, exclude_self=True))
        for radius in (math.inf, 0.125, torch.arange(30, device=device) / 64):
            assert_rows(tree.knn(7, queries, radius=radius), points, radius, 7, queries=queries)


def test_build_takes_a_snapshot_and_gradients_reach_the_given_tensor(device):
    points = torch.rand(100, 3, device=device, requires_grad=True)
    expected = knn(points, 3)
    (gradient,) = torch.autograd.grad(expected.distances.sum(), points)
    tree = built(points)
    points.detach().zero_()
    with pytest.raises(RuntimeError, match="batch must have shape"):
        tree.build(points, torch.zeros(3, dtype=torch.int64, device=device))
    assert_identical(tree.knn(3), expected)
    torch.testing.assert_close(
        torch.autograd.grad(tree.knn(3).distances.sum(), points)[0], gradient
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_reserved_memory_is_reused(device, dtype):
    tree, addresses = PointTree(), set()
    tree.reserve(40_000)
    for count in (5, 40_000, 1024):
        tree.build(
            torch.rand(count, 3, dtype=dtype, device=device),
            torch.zeros(count, device=device).int(),
        )
        addresses.add(tree._table.data_ptr())
    assert len(addresses) == 1


def through_state_dict(tree):
    other = PointTree()
    other.load_state_dict(tree.state_dict(), assign=True)
    return other


def through_legacy_file(tree):
    torch.save(tree, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_average(tree):
    averaged = AveragedModel(PointTree(), use_buffers=True)
    averaged.update_parameters(tree)
    return averaged.module


@pytest.mark.parametrize(
    "move",
    [
        copy.deepcopy,
        lambda tree: pickle.loads(pickle.dumps(tree)),
        lambda tree: tree.half(),
        through_state_dict,
        through_legacy_file,
        through_average,
    ],
)
def test_copies_search_alike_on_any_device(device, move):
    points, batch = scene("lattice", 2000, "cpu"), torch.randint(3, (2000,))
    expected = knn(points, 4, points[:50], batch, batch[:50])
    for start, end in [("cpu", device), (device, "cpu")]:
        tree = move(built(points.to(start), batch.to(start))).to(end)
        found = tree.knn(4, points[:50].to(end), batch[:50].to(end))
        assert_identical([each.cpu() for each in found], expected)
    with pytest.raises(RuntimeError, match="no points yet"):
        move(PointTree()).knn(1)


def test_stored_forms_load():
    points = torch.tensor([[0.0], [3], [1]])
    loaded, unpickled = PointTree(), PointTree.__new__(PointTree)
    loaded.load_state_dict({"points": points, "has_tree": torch.tensor(True)})
    unpickled.__setstate__((0, points, None, True, True))
    for tree in (loaded, unpickled):
        assert tree.knn(1, exclude_self=True).index.tolist() == [[2], [2], [0]]
    with pytest.raises(RuntimeError, match=r"cannot load the PointTree.*points must have shape"):
        loaded.load_state_dict({"points": torch.zeros(3), "has_tree": torch.tensor(True)})


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint_does_not_drop_the_batch(tmp_path):
    points = torch.rand(9, 3)
    checkpoint.save(built(points, torch.arange(9)).state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(checkpoint.CheckpointException, match="batch, which would be dropped"):
        checkpoint.load(built(points).state_dict(), checkpoint_id=tmp_path)


class Model(torch.nn.Module):
    def __init__(self, points):
        super().__init__()
        self.kept, self.rebuilt, self.unused = built(points), PointTree(), PointTree()

    def forward(self, points: torch.Tensor):
        self.rebuilt.build(points)
        own = self.rebuilt.knn(3, radius=0.2, index_dtype=torch.int64)
        return self.kept.knn(2, points).distances, own.index, knn(points, 4).distances


@needs_torchscript
def test_a_saved_script_runs_in_a_new_process(device, tmp_path):
    model, points = Model(torch.rand(200, 3, device=device)), torch.rand(90, 3, device=device)
    assert_identical(run_saved_script(torch.jit.script(model), (points,), tmp_path), model(points))


def test_compiles_once_for_any_number_of_points(device):
    model = Model(torch.rand(200, 3, device=device))
    model(torch.rand(50, 3, device=device))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for count, stance in [(90, "default"), (2048, "fail_on_recompile")]:
        points = torch.rand(count, 3, device=device)
        with torch.compiler.set_stance(stance):
            found = compiled(points)
        assert_identical(found, model(points))


@pytest.mark.parametrize(
    ("count", "dtype"), [(0, torch.half), (1024, torch.float64), (33_000, torch.float32)], ids=str
)
def test_opcheck(device, count, dtype):
    points, batch = torch.rand(count, 3, device=device).to(dtype), None
    if dtype == torch.float64:
        batch = torch.randint(2, (count,), device=device)
    tree, checks = ops._point_tree_build(points, batch), ("test_schema", "test_faketensor")
    assert torch.equal(tree, ops._point_tree_build(points, batch))
    torch.library.opcheck(ops._point_tree_build, (points, batch), test_utils=checks)
    arguments = points, 2, None, batch, None, "L2", False, False, torch.int64, tree, 0.5
    torch.library.opcheck(ops._knn, arguments, test_utils=checks)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("share", [0.01, 1.0])
def test_a_damaged_tree_gives_some_result_or_an_error(device, dtype, share):
    points = torch.rand(1500, 3, dtype=dtype, device=device)
    tree = ops._point_tree_build(points, None)
    for noise in (torch.randint_like(tree, -(2**31), 2**31), tree * 0, tree * 0 - 1):
        damaged = tree.where(torch.rand(len(tree), device=device) >= share, noise)
        for k, queries in [(3, None), (3, points[:50]), (50, points[:50])]:
            with contextlib.suppress(RuntimeError):
                found = ops._knn(
                    points, k, queries, None, None, "L2", False, False, torch.int32, damaged
                )
                assert found[0].cpu().shape[1] == k
    with pytest.raises(RuntimeError, match="tree must be int32 of shape"):
        ops._knn(points, 1, None, None, None, "L2", False, False, torch.int32, tree[1:])
    assert knn(points, 1).index[:, 0].tolist() == list(range(1500))


@pytest.mark.caching_allocator
def test_a_build_and_a_search_replay_in_a_graph(cuda):
    points, queries = torch.rand(5000, 3, device=cuda), torch.rand(40, 3, device=cuda)
    tree = built(points)
    tree.knn(4, queries)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tree.build(points)
        found = tree.knn(4, queries)
    points.uniform_()
    graph.replay()
    assert_rows(found, points, math.inf, 4, queries=queries)
