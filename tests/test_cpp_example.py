"""A C++ program with no Python runs a saved model. `make cpp-example` builds it."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from spatial_hash import NeighborReduce
from support import ROOT, needs_torchscript, run_python

EXAMPLE = ROOT / "examples/cpp"
BUILD = Path(os.environ.get("SPATIAL_HASH_CPP_BUILD", EXAMPLE / "build"))
PROGRAM, LIBRARY = BUILD / "run_model", BUILD / "libspatial_hash.so"

pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="needs `make cpp-example`")


def run_model(*arguments, points=""):
    return subprocess.run(
        [PROGRAM, *arguments], input=points, capture_output=True, text=True, timeout=300
    )


@needs_torchscript
def test_the_saved_model_gives_labels_neighbours_and_gradients(device, tmp_path):
    run_python(EXAMPLE / "save_model.py", tmp_path / "scene.pt")
    points = torch.randint(-8, 48, (2000, 3)) / 4
    text = "".join("{} {} {}\n".format(*point) for point in points.tolist())
    result = run_model(LIBRARY, tmp_path / "scene.pt", device, points=text)
    assert result.returncode == 0, result.stderr

    voxels = points.floor().long()
    inside = ((voxels >= 0) & (voxels < 10)).all(dim=1)
    labels = (voxels @ torch.tensor([100, 10, 1])).where(inside, -1)
    counts = ((points[:, None] - points).square().sum(dim=2) <= 1).sum(dim=1) - 1
    printed = [list(map(int, line.split())) for line in result.stdout.splitlines()]
    assert printed == torch.stack([labels, counts], dim=1).tolist()

    result = run_model(LIBRARY, tmp_path / "scene.pt", device, "--gradient", points=text)
    assert result.returncode == 0, result.stderr
    points.requires_grad_()
    distances = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")
    ((1 - distances).relu().square().sum() / 2).backward()
    printed = [list(map(float, line.split())) for line in result.stdout.splitlines()]
    torch.testing.assert_close(torch.tensor(printed), points.grad, rtol=0, atol=1e-4)


class Springs(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.sums = NeighborReduce(lambda offset: (1 - offset.norm()) ** 2)

    @torch.jit.export
    def energy(self, points: torch.Tensor):
        return self.sums(points, 1.0).sum()


@needs_torchscript
def test_a_users_function_has_its_gradient_without_python(device, tmp_path):
    model, points = Springs(), (4 * torch.rand(200, 3)).requires_grad_()
    model.energy(points).backward()
    torch.jit.script(model).save(tmp_path / "springs.pt")
    text = "".join("{} {} {}\n".format(*point) for point in points.tolist())
    result = run_model(LIBRARY, tmp_path / "springs.pt", device, "--gradient", points=text)
    assert result.returncode == 0, result.stderr
    printed = [list(map(float, line.split())) for line in result.stdout.splitlines()]
    torch.testing.assert_close(torch.tensor(printed), points.grad, rtol=1e-4, atol=1e-4)


def test_the_library_loads_without_python(tmp_path):
    result = run_model(LIBRARY, tmp_path / "absent.pt")
    assert result.returncode == 1
    assert "absent.pt" in result.stderr
    assert "must be built against" not in result.stderr
