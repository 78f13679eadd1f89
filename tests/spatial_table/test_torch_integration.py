from concurrent.futures import ThreadPoolExecutor

import torch

from neighbor_reference import splits_of
from support import needs_torchscript, run_python, threads

ops = torch.ops.spatial_hash


class Table(torch.nn.Module):
    def forward(self, points: torch.Tensor, splits: torch.Tensor):
        return torch.ops.spatial_hash.build_spatial_hash_table(points, 0.05, splits, 0.25)


def inputs(device, count=500):
    return torch.rand(count, 3, device=device), splits_of([100, count - 100])


def same(results, expected):
    return all(torch.equal(a, b) for a, b in zip(results, expected, strict=True))


def test_opcheck(device):
    points, splits = inputs(device)
    torch.library.opcheck(ops.build_spatial_hash_table.default, (points, 0.1, splits, 0.5))


@needs_torchscript
def test_saved_script_runs_in_a_new_process(device, tmp_path):
    given = inputs(device)
    torch.jit.script(Table()).save(tmp_path / "model.pt")
    torch.save(given, tmp_path / "inputs.pt")
    program = """if True:
        import os, sys, torch, spatial_hash
        os.chdir(sys.argv[1])
        torch.save(torch.jit.load("model.pt")(*torch.load("inputs.pt")), "results.pt")"""
    run_python("-c", program, tmp_path)
    assert same(torch.load(tmp_path / "results.pt"), Table()(*given))


def test_compiles_once_for_any_number_of_points(device):
    torch.compiler.reset()
    compiled = torch.compile(Table(), fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for count in (500, 777):
            given = inputs(device, count)
            assert same(compiled(*given), Table()(*given))


def test_many_python_threads(device):
    clouds = [inputs(device, 40_000 + i) for i in range(6)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda given: Table()(*given), clouds))
    assert all(same(result, Table()(*given)) for result, given in zip(results, clouds, strict=True))


def test_forked_worker():
    given = inputs("cpu", 40_000)
    with threads(2):
        expected = Table()(*given)
    loader = torch.utils.data.DataLoader(
        [given],
        batch_size=None,
        collate_fn=lambda item: Table()(*item),
        worker_init_fn=lambda _: torch.set_num_threads(2),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=60,
    )
    assert same(next(iter(loader)), expected)


def test_side_stream(cuda):
    points, splits = inputs(cuda, 40_000)
    expected = Table()(points, splits)
    late = torch.zeros_like(points)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        assert same(Table()(late.copy_(points), splits), expected)
