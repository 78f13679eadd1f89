from concurrent.futures import ThreadPoolExecutor

import torch

from neighbor_reference import splits_of
from support import assert_identical, needs_torchscript, run_in_forked_worker, run_saved_script

ops = torch.ops.spatial_hash


class Table(torch.nn.Module):
    def forward(self, points: torch.Tensor, splits: torch.Tensor):
        index, cells, items = torch.ops.spatial_hash.build_spatial_hash_table(
            points, 0.03, splits, 0.25
        )
        found = torch.ops.spatial_hash.fixed_radius_search(
            points, points, 0.03, splits, splits, items, index, cells, return_distances=True
        )
        return index, cells, items, found[0], found[1], found[2]


def inputs(device, count=500):
    return torch.rand(count, 3, device=device), splits_of([100, count - 100])


def test_opcheck(device):
    points, splits = inputs(device)
    torch.library.opcheck(ops.build_spatial_hash_table.default, (points, 0.1, splits, 0.5))
    index, cells, items = ops.build_spatial_hash_table(points, 0.1, splits, 0.5)
    arguments = (points, points, 0.1, splits, splits, items, index, cells)
    torch.library.opcheck(ops.fixed_radius_search.default, arguments)
    torch.library.opcheck(
        ops.fixed_radius_search.default, (*arguments, torch.int64, "L1", True, True)
    )


@needs_torchscript
def test_saved_script_runs_in_a_new_process(device, tmp_path):
    given = inputs(device)
    assert_identical(run_saved_script(Table(), given, tmp_path), Table()(*given))


def test_compiles_once_for_any_number_of_points(device):
    torch.compiler.reset()
    compiled = torch.compile(Table(), fullgraph=True, dynamic=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for count in (500, 777):
            given = inputs(device, count)
            assert_identical(compiled(*given), Table()(*given))


def test_many_python_threads(device):
    clouds = [inputs(device, 40_000 + i) for i in range(6)]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda given: Table()(*given), clouds))
    assert_identical(results, [Table()(*given) for given in clouds])


def test_forked_worker():
    given = inputs("cpu", 40_000)
    expected = Table()(*given)
    assert_identical(run_in_forked_worker(lambda: Table()(*given)), expected)


def test_side_stream(cuda):
    points, splits = inputs(cuda, 40_000)
    expected = Table()(points, splits)
    late = torch.zeros_like(points)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        assert_identical(Table()(late.copy_(points), splits), expected)
