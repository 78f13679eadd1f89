from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from spatial_hash import HashGrid, edge_index, gather, radius_knn, radius_search
from support import (
    assert_identical,
    assert_same,
    needs_torchscript,
    run_in_forked_worker,
    run_python,
    run_saved_script,
    threads,
)

ops = torch.ops.spatial_hash


class Model(torch.nn.Module):
    def __init__(self, dims=None):
        super().__init__()
        self.grid = HashGrid(dims)

    def forward(self, points: torch.Tensor, queries: torch.Tensor, batch: torch.Tensor):
        found = radius_search(points, 0.2, batch=batch, return_distances=True, sort="distance")
        nearest = radius_knn(points, 0.2, 4, queries)
        self.grid.build(points, 0.2)
        listed = self.grid.search(0.25, queries, sort="index", index_dtype=torch.int64)
        return (
            edge_index(found),
            found.distances,
            gather(points, nearest.index),
            gather(points, nearest.index, 0.5),
            listed.index,
            self.grid.knn(0.2, 3, exclude_self=True).distances,
            self.grid.point_ids if self.training else listed.row_splits,
        )


class Lookup(torch.nn.Module):
    def __init__(self, points, batch):
        super().__init__()
        self.grid, self.unused = HashGrid((4, 5, 6)), HashGrid()
        self.grid.reserve(10**6)
        self.grid.build(points, 0.2, batch)

    def forward(self, queries: torch.Tensor, batch: torch.Tensor):
        found = self.grid.knn(0.2, 4, queries, batch)
        return found.index, found.distances, self.grid.cell_ends


def inputs(device, count=300):
    clouds = torch.rand(count, 3, device=device), torch.rand(count // 3, 3, device=device)
    return *clouds, torch.randint(2, (count,), device=device)


def assert_same_with_gradients(model, given):
    results = []
    for candidate in (model, Model((4, 4, 4)).train(model.training)):
        points = given[0].clone().requires_grad_()
        outputs = candidate(points, *given[1:])
        sum(output.clamp(max=9).sum() for output in outputs if output.requires_grad).backward()
        results.append([*outputs, points.grad])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_opcheck(device, dtype):
    points, queries, batch = inputs(device)
    points, queries = points.to(dtype), queries.to(dtype)
    cells = ops._hash_grid_build(points, 0.2, None)
    alone, beside = (None, batch, None, "L2", True, True), (queries, None, None, "L1", True, False)
    for operator, arguments in [
        (ops._hash_grid_build, (points, 0.2, batch if dtype == torch.float64 else None)),
        (ops._hash_grid_rebuild, (points, 0.2, cells.clone(), points.clone())),
        (ops._hash_grid_buckets, (points, 0.2, batch, [3, 4, 5])),
        (ops._radius_search, (points, 0.2, *alone, False, False, None, torch.int32)),
        (ops._radius_search, (points, 0.2, *beside, True, False, "index", torch.int64, cells, 0.2)),
        (ops._radius_knn, (points, 0.2, 5, *beside, "first", False, cells, 0.2)),
    ]:
        torch.library.opcheck(operator.default, arguments)


@needs_torchscript
def test_script(device):
    scripted = torch.jit.script(Model((4, 4, 4)))
    # The executor optimizes a graph after its first runs.
    for count in (300, 200, 400):
        assert_same_with_gradients(scripted, inputs(device, count))


@needs_torchscript
def test_saved_scripts_run_in_a_new_process(device, tmp_path):
    points, queries, batch = inputs(device)
    cases = [(Model(), (points, queries, batch)), (Lookup(points, batch), (queries, batch[:100]))]
    for model, given in cases:
        assert_same(run_saved_script(model, given, tmp_path), model(*given))
        assert (tmp_path / "model.pt").stat().st_size < 200_000


@pytest.mark.parametrize(("dims", "training"), [(None, False), ((4, 4, 4), True)])
def test_compiles_once_for_any_number_of_points(device, dims, training):
    torch.compiler.reset()
    model = Model(dims).train(training)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(*inputs(device))
    for count in (200, 900, 510):
        given = inputs(device, count)
        with torch._dynamo.config.patch(error_on_recompile=count != 200):
            assert_same(compiled(*given), Model(dims).train(training)(*given))
        assert_same(model.grid.knn(0.2, 3), radius_knn(given[0], 0.2, 3))


def test_a_compiled_query_follows_eager_builds(device):
    torch.compiler.reset()
    grid = HashGrid()
    compiled = torch.compile(
        lambda queries: grid.knn(0.2, 3, queries), fullgraph=True, backend="aot_eager"
    )
    for step, count in enumerate((300, 600, 900, 450, 1200)):
        points, queries, _ = inputs(device, count)
        grid.build(points, 0.2)
        with torch._dynamo.config.patch(error_on_recompile=step > 1):
            assert_same(compiled(queries), radius_knn(points, 0.2, 3, queries))


def test_inductor_with_gradients(device):
    torch.compiler.reset()
    assert_same_with_gradients(torch.compile(Model((4, 4, 4)), fullgraph=True), inputs(device))


def search(points):
    return [*radius_search(points, 0.03), *radius_knn(points, 0.03, 4)]


def test_many_python_threads(device):
    clouds = [torch.rand(40_000 + i, 3, device=device) for i in range(6)]
    with ThreadPoolExecutor(3) as pool:
        for result, points in zip(pool.map(search, clouds), clouds, strict=True):
            assert_same(result, search(points))


def test_a_first_import_in_a_fork_whose_parent_ran_torchs_threads():
    program = """if True:
        import os, signal, torch
        torch.set_num_threads(2)
        line = torch.arange(100_000.0)[:, None] + 1
        if os.fork() == 0:
            signal.alarm(60)
            import spatial_hash
            print(len(spatial_hash.radius_search(line, 1.5).index), flush=True)
            os._exit(0)
        os.wait()"""
    assert run_python("-c", program) == "299998\n"


def test_torch_still_runs_in_a_fork_after_a_search():
    program = """if True:
        import os, signal, numpy, torch, spatial_hash
        torch.set_num_threads(2)
        line = torch.from_numpy(numpy.arange(100_000.0)[:, None])
        for _ in range(2):
            spatial_hash.radius_search(line, 1.5)
            if os.fork() == 0:
                signal.alarm(60)
                print(int(line.add(1).max()), flush=True)
                os._exit(0)
            os.wait()"""
    assert run_python("-c", program) == "100000\n" * 2


def test_all_threads_flush_denormals_as_the_caller_does():
    points = torch.rand(20_000, 3) * 2e-18
    # Threads take over the setting as they start, so these start first.
    with threads(2):
        radius_search(points, 1.1e-19)
    torch.set_flush_denormal(True)
    try:
        with threads(1):
            expected = radius_search(points, 1.1e-19)
        with threads(2):
            assert_identical(radius_search(points, 1.1e-19), expected)
    finally:
        torch.set_flush_denormal(False)


def test_forked_worker():
    points = torch.rand(40_000, 3)
    expected = search(points)
    assert_same(run_in_forked_worker(lambda: search(points)), expected)


def test_side_stream(cuda):
    points = torch.rand(40_000, 3, device=cuda)
    expected, late = search(points), torch.zeros_like(points)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        assert_same(search(late.copy_(points)), expected)
