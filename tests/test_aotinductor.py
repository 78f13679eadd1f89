"""Every operator, exported and packaged with AOTInductor, against eager mode."""

import pytest
import torch

import spatial_hash as sh
from spatial_hash.compat import pytorch3d, torch_cluster
from support import assert_identical

ops = torch.ops.spatial_hash

# Saved models call these, and today's programs do not.
SUPERSEDED = {
    "_radius_search",
    "_radius_knn",
    "_neighbor_list",
    "_voxelize",
    "_voxelize_features",
    "_hashmap_gather",
}
# Only growth calls these, which an exported program refuses.
OF_GROWTH = {"_hashmap_rows_needed", "_hashmap_forbid_capture"}
# A traced build gets fresh tensors instead.
EAGER_ONLY = {"_hash_grid_rebuild"}


def searches(points, batch):
    grid = sh.HashGrid((4, 4, 4))
    grid.build(points, 0.2, batch)
    tree = sh.PointTree()
    tree.build(points)
    return [
        *tree.knn(3, radius=0.2, index_dtype=torch.int64),
        *sh.knn(points, 2, batch=batch),
        *sh.radius_knn(points, torch.inf, 2, keep="first"),
        *sh.radius_search(points, points[:, 0] / 4, point_radii=points[:, 1] / 4),
        sh.edge_index(sh.radius_search(points, 0.2)),
        *sh.radius_search(points, 0.2, return_distances=True, index_dtype=torch.int64),
        *sh.radius_knn(points, 0.2, 4, batch=batch, metric="L1"),
        *grid.search(0.2, sort="distance"),
        grid.point_ids,
    ]


def jobs(points, batch):
    cell = torch.eye(3, device=points.device)
    return [
        *sh.voxelize(points, [0.2, 0.3, 0.4], batch, points, "max"),
        *sh.voxelize(points, 0.2, None, points, "sum", ([0, 0, 0], [0.5, 1, 1]), 40),
        *sh.kernel_map(sh.voxelize(points, 0.2).coords, 3, 2, [1, 0, 1]),
        *sh.neighbor_list(points, 0.2, cell, [True, False, True]),
        *sh.neighbor_list(points, 0.2, cell, half=True, max_pairs=500),
        *sh.neighbor_list(points, 0.2, cell, queries=points[:20], sort="distance"),
        *sh.neighbor_list(points, 0.2, sort="index", types=batch, type_cutoffs=cell + 0.1),
        *sh.neighbor_matrix(points, 0.2, 4, cell, batch=batch),
        sh.radius_count(points, 0.2, points[:20], metric="L1"),
        sh.radius_count(points, 0.2, batch=batch, cell=cell),
        sh.dbscan(points, 0.12, 3),
        sh.dbscan(points, 0.12, 2, batch, cell, [True, False, True]),
        torch_cluster.radius_graph(points, 0.2, batch),
        pytorch3d.ball_query(points[None], points[None], K=3).idx,
    ]


def samples(points, batch):
    wide = points.repeat(1, 2)[None]
    return [
        sh.farthest_points(points, 9),
        sh.farthest_points(points, 9, batch),
        *pytorch3d.sample_farthest_points(wide, K=9),
        pytorch3d.knn_points(wide, wide, K=3).idx,
    ]


def moves(points, batch):
    nearest, listed = sh.radius_knn(points, 0.2, 4), sh.radius_search(points, 0.2)
    return [
        sh.edge_index(nearest),
        sh.gather(points, nearest.index, 0.5),
        sh.scatter(points, batch, 3, "mean"),
        sh.gather_sum(points, nearest.index, nearest.distances),
        sh.gather_sum(points, listed.index, None, listed.row_splits),
        sh.group_indices(batch, 2, 5),
    ]


def backward_operators(points, batch):
    """As in an exported training step. The order of a sum of two terms does not matter."""
    first, second = torch.arange(200, device=points.device).view(2, 100)
    index, gradient = first.unsqueeze(1), points[100:]
    sources, shifts = ops._scatter(points, batch, 2, "max")[1], (gradient * 3).int()
    return [
        ops._scatter_backward(points[:2], batch, sources, "max"),
        ops._gather_sum_transposed(gradient, index, None, None, 200),
        ops._cell_corners_backward(points[:, :2], points[:, :1]),
        ops._pair_dots(points, index, gradient, None),
        ops._distances_backward(gradient[:, :1], points, index, None, "L2", False),
        ops._vectors_backward(gradient, first, second, 200),
        ops._cell_backward(gradient, first, shifts, first, 100),
    ]


def open3d_table(points, splits):
    index, cell_splits, table_splits = ops.build_spatial_hash_table(points, 0.2, splits, 0.25)
    table = points, points, 0.2, splits, splits, table_splits, index, cell_splits
    return [
        *ops._items_of_splits(points, points, splits, splits),
        *ops.fixed_radius_search(*table),
        *ops.fixed_radius_search(*table, torch.int32, "L1"),
        *ops.fixed_radius_search(*table, torch.int64, return_distances=True),
    ]


def map_operators(keys):
    state = ops.hashmap_create(300, 3, torch.int32, keys.device, "slab")
    results = [*ops.hashmap_insert(*state, keys), ops.hashmap_erase(*state, keys[:9])]
    weight = torch.zeros(300, 2, device=keys.device)
    ops._hashmap_random_rows(weight, state[1], results[0], results[1], 0.5, 7)
    results.append(weight)
    state = ops.hashmap_reserve(*state, 400)
    results += [
        ops.hashmap_find_neighbors(*state, keys, keys[:2]),
        ops.hashmap_active_indices(*state),
        ops.hashmap_bucket_sizes(*state),
        ops.hashmap_slabs_per_superblock(*state),
        ops.hashmap_refusals(*state),
        ops.hashmap_check(*ops._hashmap_restore(*state, "flat")),
    ]
    ops.hashmap_clear(*state)
    return [*results, ops.hashmap_size(*state)]


def pair_function(module, points):
    """The backward operator too, with the program of a call that was made before."""
    search = points, 0.2, None, None, None, None, False, None, [1], None
    program, tables = next(iter(module._traced.values()))[0], [None] * 7
    return [
        module(points, 0.2),
        ops._neighbor_reduce_backward(
            *search, program, "sum", *tables, points[:, :0].long(), points, "1000000"
        ),
    ]


class Everything(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        layout = [torch.float32, torch.int64], [3, ()]
        self.map = sh.HashMap(300, torch.int32, 3, *layout, device, grow=False)
        self.sums = sh.NeighborReduce(torch.exp)
        self.sums(torch.zeros(1, 3), 1.0)
        self.grid = sh.HashEmbedding(2, 3, grow=False, device=device, init_std=0.5)
        # A package cannot write to a parameter, so the keys come first.
        self.grid.interpolate(torch.full((1, 3), 1.5, device=device))
        self.grid.requires_grad_(False).eval()

    def forward(self, points, batch, keys, splits):
        return [
            *searches(points, batch),
            *jobs(points, batch),
            *samples(points, batch),
            *moves(points, batch),
            *backward_operators(points, batch),
            *open3d_table(points, splits),
            *map_operators(keys),
            *pair_function(self.sums, points),
            *self.map.assign(keys[:50], [points[:50], batch[:50]]),
            *self.map.accumulate(keys, [points, batch], "sum", batch == 1),
            *self.map.lookup(keys, -1),
            self.map.active_mask(),
            self.grid.interpolate(points * 3),
        ]


def inputs(device):
    points = torch.rand(200, 3, device=device)
    batch = torch.randint(2, (200,), device=device)
    return points, batch, (points * 6).int(), torch.tensor([0, 80, 200])


def called(program):
    targets = (str(node.target).split(".") for node in program.graph.nodes)
    return {parts[1] for parts in targets if parts[0] == "spatial_hash"}


def test_the_model_calls_every_operator():
    exported = torch.export.export(Everything("cpu"), inputs("cpu"))
    names = torch._C._dispatch_get_all_op_names()
    every = {name.split("::")[1] for name in names if name.startswith("spatial_hash::")}
    # What a public operator decomposes into is covered with it.
    every -= {name for name in every if name.endswith("_coded") or name[1:] in every}
    assert every - called(exported) == SUPERSEDED | OF_GROWTH | EAGER_ONLY


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_package_gives_the_eager_results(device, tmp_path):
    exported = torch.export.export(Everything(device), inputs(device))
    path = torch._inductor.aoti_compile_and_package(exported, package_path=f"{tmp_path}/model.pt2")
    packaged, eager = torch._inductor.aoti_load_package(path), Everything(device)
    # The second call meets the keys that the first left in the map.
    for given in (inputs(device), inputs(device)):
        assert_identical(list(packaged(*given)), eager(*given))
