"""The real PyTorch Geometric, of whichever version is installed, after `install()`."""

import pytest
import torch

from sampling_reference import nearest_rows, samples_by_item
from spatial_hash.compat import pyg, torch_cluster
from support import assert_identical, needs_torchscript, run_python

# PyG scripts some of its classes as it is imported.
pytestmark = needs_torchscript


@pytest.fixture
def geometric():
    module = pytest.importorskip("torch_geometric", minversion="2.7")
    pyg.install()
    return module


def scene(device):
    batch = torch.repeat_interleave(torch.tensor([30, 3, 27])).to(device)
    return torch.rand(60, 3, device=device), batch


def test_functions(geometric, device):
    nn, (pos, batch) = geometric.nn, scene(device)
    y, of_y = pos[:33:2] + 0.01, batch[:33:2].contiguous()
    rows = samples_by_item(pos, [15, 2, 14], batch, from_left=True)
    assert nn.fps(pos, batch, 0.5, False).tolist() == [index for row in rows for index in row]
    assert len(nn.fps(pos.clone().requires_grad_(), ratio=0.25)) == 15
    rows = nearest_rows(pos, y, 4, batch, of_y)
    assert nn.knn(pos, y, 4, batch, of_y)[1].tolist() == [i for row, _ in rows for i in row]
    for name, arguments in [
        ("knn", (pos, y, 3, None, None, True)),
        ("knn_graph", (pos, 4, batch)),
        ("radius", (pos, y, 0.4, batch, of_y, 3)),
        ("radius_graph", (pos, 0.4, batch)),
        ("nearest", (pos[:33], y, batch[:33], of_y)),
    ]:
        assert_identical(getattr(nn, name)(*arguments), getattr(torch_cluster, name)(*arguments))
    cells = (pos * 2).long() * torch.tensor([1, 2, 4], device=device)
    assert nn.voxel_grid(pos, 0.5, batch, 0.0, 0.9).equal(cells.sum(1) + 8 * batch)


def test_transforms_and_interpolation(geometric, device):
    transforms, (pos, batch) = geometric.transforms, scene(device)
    data = geometric.data.Data(pos=pos)
    assert transforms.KNNGraph(3)(data).edge_index.equal(torch_cluster.knn_graph(pos, 3))
    assert transforms.RadiusGraph(0.3)(data).edge_index.equal(torch_cluster.radius_graph(pos, 0.3))
    assert len(transforms.GridSampling(0.5, 0.0, 0.9)(data).pos) == len(
        (pos * 2).long().unique(dim=0)
    )
    torch.testing.assert_close(geometric.nn.knn_interpolate(pos, pos, pos, batch, batch), pos)


@pytest.mark.parametrize("name", ["SchNet", "DynamicEdgeConv", "GravNetConv", "XConv"])
def test_models_train(geometric, device, name):
    pos, batch = scene(device)[0], torch.arange(60, device=device) // 20
    features, numbers = pos.repeat(1, 2), torch.ones(60, dtype=torch.int64, device=device)
    arguments, inputs = {
        "SchNet": ((8, 8, 1, 8, 0.6), (numbers, pos, batch)),
        "DynamicEdgeConv": ((torch.nn.Linear(12, 1), 4), (features, batch)),
        "GravNetConv": ((6, 1, 4, 4, 3), (features, batch)),
        "XConv": ((6, 1, 3, 4), (features, pos, batch)),
    }[name]
    model = getattr(geometric.nn, name)(*arguments).to(device)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.003), []
    for _ in range(10):
        optimizer.zero_grad()
        losses.append((model(*inputs) - 1).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]


def test_scripts(geometric, device):
    nn, (pos, batch) = geometric.nn, scene(device)
    for function, arguments in [
        (nn.knn_graph, (pos, 4, batch)),
        (nn.radius_graph, (pos, 0.4, batch)),
        (nn.nearest, (pos, pos[::3], batch, batch[::3])),
    ]:
        assert_identical(torch.jit.script(function)(*arguments), function(*arguments))


def test_operators(geometric, device):
    if not hasattr(torch.ops.pyg, "knn"):
        pytest.skip("PyG 2.7 calls no operators")
    ops, x = torch.ops.pyg, torch.arange(6.0, device=device)[:, None]
    ptr = torch.tensor([0, 2, 4, 6], dtype=torch.int32, device=device)
    assert ops.nearest(x, x[:4], ptr, ptr[:3].long()).tolist() == [0, 1, 2, 3, -1, -1]
    assert ops.knn(x, x, ptr[:2], ptr[:2]).tolist() == [[0, 1], [0, 1]]
    assert ops.radius(x, x, None, ptr, 0.5).tolist() == [[0, 1], [0, 1]]
    for operator, arguments in [
        (ops.knn, (x, x, ptr, ptr, 2)),
        (ops.radius, (x, x)),
        (ops.fps, (x, ptr, 0.5, False)),
        (ops.nearest, (x, x)),
        (ops.grid_cluster, (x, x[2])),
    ]:
        torch.library.opcheck(operator.default, arguments, test_utils=["test_faketensor"])


def test_it_changes_only_what_it_serves():
    """With another library's kernel in place, as pyg-lib's would be."""
    pytest.importorskip("torch_geometric", minversion="2.7")
    program = """if True:
        import sys, torch, spatial_hash
        assert "torch_geometric" not in sys.modules
        import torch_geometric
        from torch_geometric.nn import nearest
        theirs = torch.library.Library("pyg", "FRAGMENT")
        theirs.define("nearest(Tensor x, Tensor y, Tensor? ptr_x, Tensor? ptr_y) -> Tensor")
        theirs.impl("nearest", lambda x, *others: x, "CPU")
        version, torch_geometric.__version__ = torch_geometric.__version__, "2.6.1"
        try:
            spatial_hash.compat.pyg.install()
        except ImportError as error:
            print(error)
        torch_geometric.__version__, flags = version, dict(vars(torch_geometric.typing))
        spatial_hash.compat.pyg.install()
        spatial_hash.compat.pyg.install()
        assert nearest(torch.tensor([5.0]), torch.tensor([0.0, 4])).tolist() == [1]
        for flag in ("WITH_PYG_LIB", "WITH_TORCH_CLUSTER", "WITH_GRACLUS"):
            assert vars(torch_geometric.typing).get(flag) == flags.get(flag)
        assert not {"torch_cluster", "pyg_lib"} & set(sys.modules)"""
    assert "2.7 or later" in run_python("-c", program)
