"""Arguments as people type them, and the errors for those of a wrong type."""

import numpy as np
import pytest
import torch

from containers.helpers import keys_of, two_value_map, values_of
from spatial_hash import (
    HashEmbedding,
    HashGrid,
    HashMap,
    HashSet,
    PointTree,
    dbscan,
    edge_index,
    farthest_points,
    gather,
    kernel_map,
    knn,
    neighbor_list,
    neighbor_matrix,
    radius_count,
    radius_knn,
    radius_search,
    voxelize,
)
from spatial_hash.compat import open3d, pytorch3d, torch_cluster
from support import assert_identical, needs_torchscript


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("flag", [np.True_, np.False_, 1, 0, np.int64(1), np.array(True)], ids=repr)
def test_one_flag_of_any_kind_is_pbc(device, flag):
    atoms = torch.tensor([[0.1, 0, 0], [3.9, 0, 0]], device=device)
    cell = 4 * torch.eye(3, device=device)
    for pbc in (flag, [flag] * 3, np.array([flag] * 3)):
        assert neighbor_list(atoms, 1.0, cell, pbc).count == (2 if flag else 0)
        assert neighbor_matrix(atoms, 1.0, 1, cell, pbc).counts.tolist() == [int(flag)] * 2
        assert radius_count(atoms, 1.0, cell=cell, pbc=pbc).tolist() == [2 if flag else 1] * 2
        assert dbscan(atoms, 1.0, cell=cell, pbc=pbc).tolist() == [0, 0 if flag else 1]


def test_no_device_is_torchs_default_device(device, tmp_path):
    HashSet(4, torch.int32, 3).save(tmp_path / "set")
    two_value_map(4).save(tmp_path / "map")
    makers = [
        lambda **where: HashSet(4, torch.int32, 3, **where),
        lambda **where: HashMap(4, torch.int32, 3, torch.float32, 2, **where),
        lambda **where: HashEmbedding(2, 3, **where),
        lambda **where: HashSet.load(tmp_path / "set", **where),
        lambda **where: HashMap.load(tmp_path / "map", **where),
    ]
    for default, count in [(device, 5), ("meta", 3)]:
        for make in makers[:count]:
            with torch.device(default):
                made = {default: make(device=None), "cpu": make()}
            for expected, module in made.items():
                assert {each.device.type for each in module.state_dict().values()} == {expected}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bool])
def test_torch_cluster_takes_a_batch_of_any_dtype(device, dtype):
    x = torch.tensor([0.0, 1, 2, 3], device=device)
    batch = torch.tensor([0, 0, 1, 1], dtype=dtype, device=device)
    assert torch_cluster.radius_graph(x, 9.0, batch).tolist() == [[1, 0, 3, 2], [0, 1, 2, 3]]
    assert torch_cluster.radius(x, x[2:3], 9.0, batch, batch[2:3]).tolist() == [[0, 0], [2, 3]]


@pytest.mark.parametrize("scripted", [False, pytest.param(True, marks=needs_torchscript)])
def test_torch_cluster_takes_none_for_no_cap(device, scripted):
    prepare = torch.jit.script if scripted else lambda function: function
    x, everyone = torch.rand(300, 3, device=device), torch.ones(300, 300, device=device)
    pairs = prepare(torch_cluster.radius)(x, x, 2.0, max_num_neighbors=None)
    assert torch.equal(pairs, everyone.nonzero().T)
    edges = prepare(torch_cluster.radius_graph)(x, 2.0, max_num_neighbors=None)
    assert torch.equal(edges.flip(0), everyone.fill_diagonal_(0).nonzero().T)


def searched_grid(points, length):
    grid = HashGrid()
    grid.build(points, length)
    return grid.knn(length, 4)


WITH_A_LENGTH = {
    "neighbor_list": neighbor_list,
    "neighbor_matrix": lambda points, length: neighbor_matrix(points, length, 4),
    "radius_count": radius_count,
    "dbscan": dbscan,
    "radius_search": radius_search,
    "radius_knn": lambda points, length: radius_knn(points, length, 4),
    "HashGrid": searched_grid,
    "radius_graph": torch_cluster.radius_graph,
    "ball_query": lambda x, length: pytorch3d.ball_query(x[None], x[None], K=4, radius=length),
    "voxelize": voxelize,
}


@pytest.mark.parametrize("kind", [torch.tensor, np.float32])
@pytest.mark.parametrize("name", WITH_A_LENGTH)
def test_a_compiled_length_may_be_a_tensor_or_numpys(device, name, kind):
    call, points = WITH_A_LENGTH[name], torch.rand(50, 3, device=device)
    compiled = torch.compile(lambda x, length: call(x * 1, length), backend="aot_eager")
    for length in (0.25, 0.375):
        assert_identical(compiled(points, kind(length)), call(points, length))


def test_a_whole_graph_says_why_it_takes_no_tensor_as_a_cutoff():
    compiled = torch.compile(lambda x, r: neighbor_list(x, r), backend="eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="cutoff must be a Python number"):
        compiled(torch.rand(5, 3), torch.tensor(0.5))


def good_calls(device):
    """Each public function or method, with arguments that it takes."""
    x, batch = torch.rand(4, 3, device=device), torch.zeros(4, dtype=torch.long, device=device)
    keys, table, grid = keys_of(range(4), device), two_value_map(9, device), HashGrid()
    grid.build(x, 0.5, batch)
    splits, embedding = torch.tensor([0, 4]), HashEmbedding(2, 3, device=device)
    search = {"radius": 0.5, "queries": x, "query_batch": batch, "metric": "L2", "squared": False}
    cell, values = torch.eye(3, device=device), values_of(keys)
    rows = {"points_row_splits": splits, "queries_row_splits": splits}
    built = open3d.build_spatial_hash_table(x, 0.5, splits, 0.5)._asdict()
    layout = {"capacity": 4, "key_dtype": torch.int32, "key_shape": 3, "device": device}
    box, probes = {"cell": cell, "pbc": True, "batch": batch}, {"queries": x, "query_batch": batch}
    tree = PointTree()
    tree.build(x, batch)
    return [
        (knn, {"points": x, "k": 2, "batch": batch, "index_dtype": torch.int64, **probes}),
        (tree.knn, {"k": 2, **search}),
        (tree.build, {"points": x, "batch": batch}),
        (radius_count, {"points": x, "radius": 0.5, "metric": "L2", **box, **probes}),
        (dbscan, {"points": x, "radius": 0.5, "min_points": 2, **box}),
        (neighbor_matrix, {"positions": x, "cutoff": 0.5, "k": 2, **box, **probes}),
        (neighbor_list, {"positions": x, "cutoff": 0.5, "sort": "i", **box, **probes}),
        (neighbor_list, {"positions": x, "cutoff": 0.5, "types": batch, "type_cutoffs": cell}),
        (radius_search, {"points": x, "batch": batch, "index_dtype": torch.int32, **search}),
        (radius_knn, {"points": x, "batch": batch, "k": 2, "keep": "first", **search}),
        (edge_index, {"neighbors": radius_search(x, 0.5)}),
        (gather, {"values": x, "index": batch, "fill": 0}),
        (voxelize, {"points": x, "voxel_size": 1, "batch": batch, "features": x, "reduce": "sum"}),
        (neighbor_list, {"positions": x, "cutoff": 0.5, "cell": cell, "pbc": True, "max_pairs": 9}),
        (voxelize, {"points": x, "voxel_size": 1, "bounds": ([0] * 3, [1] * 3), "max_voxels": 4}),
        (kernel_map, {"coords": keys, "kernel_size": 3, "stride": 2, "padding": 1, "dilation": 1}),
        (kernel_map, {"coords": keys, "kernel_size": 3, "batch": batch, "submanifold": True}),
        (grid.build, {"points": x, "cell_width": 0.5, "batch": batch}),
        (grid.reserve, {"num_points": 9}),
        (grid.search, search),
        (grid.knn, {"k": 2, **search}),
        (HashSet, {**layout, "backend": "flat"}),
        (HashMap, {**layout, "value_dtypes": torch.int8, "value_shapes": 2}),
        (HashEmbedding, {"embedding_dim": 2, "key_dim": 3, "capacity": 4, "device": device}),
        *[(method, {"keys": keys, "values": values}) for method in (table.insert, table.assign)],
        *[(method, {"keys": keys}) for method in (table.activate, table.find, table.erase)],
        *[(method, {"keys": keys, "mask": batch == 0}) for method in (table.activate, table.erase)],
        (table.assign, {"keys": keys, "values": values, "mask": batch == 0}),
        (table.accumulate, {"keys": keys, "values": values, "reduce": "max", "mask": batch == 0}),
        (HashEmbedding, {"embedding_dim": 2, "key_dim": 3, "init_std": 0.5, "seed": 1}),
        (embedding.interpolate, {"points": x}),
        (table.lookup, {"keys": keys, "default": 0}),
        (table.find_neighbors, {"keys": keys, "offsets": keys}),
        (table.reserve, {"capacity": 20}),
        (table.value_tensor, {"i": 0}),
        (HashMap(4, torch.int32, 3, torch.float32, 3, device).insert, {"keys": keys, "values": x}),
        *[(method, {"keys": keys}) for method in (embedding, embedding.erase)],
        (torch_cluster.radius, {"x": x, "y": x, "r": 0.5, "batch_x": batch, "batch_y": batch}),
        (torch_cluster.radius_graph, {"x": x, "r": 0.5, "batch": batch, "max_num_neighbors": 2}),
        (pytorch3d.ball_query, {"p1": x[None], "p2": x[None], "lengths1": batch[:1], "K": 2}),
        (
            farthest_points,
            {"points": x, "count": 2, "batch": batch, "batch_size": 1, "start": batch[:1]},
        ),
        (torch_cluster.knn, {"x": x, "y": x, "k": 2, "batch_x": batch, "batch_y": batch}),
        (torch_cluster.knn_graph, {"x": x, "k": 2, "batch": batch}),
        (torch_cluster.nearest, {"x": x, "y": x, "batch_x": batch, "batch_y": batch}),
        (torch_cluster.fps, {"src": x, "batch": batch, "ratio": 0.5}),
        (torch_cluster.grid_cluster, {"pos": x, "size": x[0], "start": x[0], "end": x[0]}),
        (pytorch3d.knn_points, {"p1": x[None], "p2": x[None], "lengths2": batch[:1], "K": 2}),
        (pytorch3d.knn_gather, {"x": x[None], "idx": batch[None, None], "lengths": batch[:1]}),
        (pytorch3d.sample_farthest_points, {"points": x[None], "lengths": batch[:1], "K": 2}),
        (pytorch3d.chamfer_distance, {"x": x[None], "y": x[None], "weights": x[0, :1]}),
        (open3d.KNNSearch(), {"points": x, "queries": x, "k": 2, **rows}),
        (open3d.RadiusSearch(), {"points": x, "queries": x, "radii": x[:, 0], **rows}),
        (open3d.FixedRadiusSearch(), {"points": x, "queries": x, "radius": 0.5, **rows}),
        (open3d.fixed_radius_search, {"points": x, "queries": x, "radius": 0.5, **rows, **built}),
    ]


def test_every_argument_of_a_wrong_type_is_named(device):
    unhelpful = []
    for call, arguments in good_calls(device):
        call(**arguments)
        for name, good in arguments.items():
            wrongs = [object()]
            if isinstance(good, torch.Tensor):
                wrongs += [good.cpu().numpy(), good.tolist()]
            elif isinstance(good, list):
                wrongs += [[each.cpu().numpy() for each in good]]
            elif name in (
                "k",
                "K",
                "count",
                "max_pairs",
                "capacity",
                "max_num_neighbors",
                "min_points",
            ):
                wrongs += [20.5, "2"]
            elif name in ("max_voxels", "kernel_size", "stride", "seed"):
                wrongs += [2.5, "2"]
            for wrong in wrongs:
                try:
                    call(**{**arguments, name: wrong})
                    message = "accepted"
                except Exception as error:
                    message = str(error)
                if not message.startswith(name) or "Declaration" in message:
                    unhelpful.append((call, name, type(wrong), message[:80]))
    assert not unhelpful, "\n".join(map(str, unhelpful))


def test_a_wrong_type_is_still_the_runtime_error_that_operators_raise():
    for kind in (TypeError, RuntimeError):
        with pytest.raises(kind, match=r"^points must be a torch.Tensor, got numpy.ndarray of"):
            radius_search(np.zeros((4, 3)), 0.5)


@needs_torchscript
@pytest.mark.parametrize("dims", [2, 3])
def test_scripted_bounds_may_be_tuples_of_ints(device, dims):
    points, bounds = 2 * torch.rand(50, dims, device=device), ((0,) * dims, (1,) * dims)
    assert_identical(
        torch.jit.script(voxelize)(points, 0.5, bounds=bounds), voxelize(points, 0.5, bounds=bounds)
    )


def test_counts_and_lengths_of_pytorch3d(device):
    x = torch.rand(2, 300, 3, device=device)
    assert pytorch3d.sample_farthest_points(x, K=np.array([1, 2]))[1].ge(0).sum(1).tolist() == [
        1,
        2,
    ]
    with pytest.raises((ValueError, RuntimeError), match="K must"):
        pytorch3d.sample_farthest_points(x, K=[1.5, 2])
    lengths = torch.tensor([100, 200], device=device)
    narrow, wide = (pytorch3d.chamfer_distance(x, x + 1, it)[0] for it in (lengths.byte(), lengths))
    assert torch.equal(narrow, wide)
