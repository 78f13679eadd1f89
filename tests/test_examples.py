"""The demo and the examples, at small sizes. The containers' tests run their own two."""

import importlib
import re
import sys

import numpy as np
import pytest
import torch

from spatial_hash import HashMap, voxelize
from support import ROOT, run_python


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


@pytest.fixture
def run(example, device, tmp_path, monkeypatch, capsys):
    def run(name, *options):
        picture = tmp_path / "new" / "picture.png"
        arguments = [name, *options, "--device", device, "--out", picture]
        monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
        example(name).main()
        assert picture.read_bytes().startswith(b"\x89PNG")
        return capsys.readouterr().out

    return run


def number(output, pattern):
    return float(re.search(pattern.replace("#", r"([\d,.]+)"), output)[1].replace(",", ""))


def test_demo_as_a_program(device, tmp_path):
    options = "--beams", 8, "--device", device, "--out", tmp_path / "demo.png"
    output = run_python(ROOT / "examples/demo.py", *options)
    assert (
        1000 < number(output, "# voxels") < number(output, "# points") < number(output, "# pairs")
    )
    assert output.count(" ms") == 3 and (tmp_path / "demo.png").exists()


def test_demo_on_a_real_scan(run, data):
    output = run("demo", data / "clouds/lidar_sweep.npy")
    assert all(count in output for count in ["69,792 points", "12,864 voxels", "34,004,712 pairs"])


@pytest.mark.parametrize("rows", [[], [[np.nan] * 3], [[1, 2, 3], [np.inf, 0, 0]]])
def test_demo_on_next_to_nothing(run, tmp_path, rows):
    np.save(tmp_path / "cloud.npy", np.array(rows).reshape(-1, 3))
    assert number(run("demo", tmp_path / "cloud.npy"), "# voxels") == len(rows) // 2


CLOUD = np.arange(18.0).reshape(6, 3) - 4


def with_fields(*names):
    array = np.ones(len(CLOUD), [(name, "f4") for name in names])
    for name in names:
        if name.lower() in ("x", "y", "z"):
            array[name] = CLOUD[:, "xyz".index(name.lower())]
    return array


@pytest.mark.parametrize(
    "array",
    [
        CLOUD.astype(">f4"),
        CLOUD.astype("i4"),
        np.asfortranarray(CLOUD),
        CLOUD.reshape(2, 3, 3),
        np.hstack([CLOUD, CLOUD]),
        with_fields("intensity", "Z", "X", "Y"),
    ],
)
def test_npy_files_as_users_make_them(example, tmp_path, array):
    np.save(tmp_path / "cloud.npy", array)
    assert example("common").read_cloud(tmp_path / "cloud.npy").tolist() == CLOUD.tolist()


@pytest.mark.parametrize("form", [{"text": True}, {"byte_order": "<"}, {"byte_order": ">"}])
def test_ply_files_as_users_make_them(example, tmp_path, form):
    plyfile, path = pytest.importorskip("plyfile"), tmp_path / "cloud.PLY"
    vertices = plyfile.PlyElement.describe(with_fields("nx", "z", "x", "red", "y"), "vertex")
    faces = plyfile.PlyElement.describe(np.zeros(2, [("vertex_indices", "i4", 3)]), "face")
    plyfile.PlyData([faces, vertices], **form).write(path)
    assert example("common").read_cloud(path).tolist() == CLOUD.tolist()
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match=r"cut short|unexpected length"):
        example("common").read_cloud(path)


FACES = "element face 2\nproperty list uchar int vertex_indices\n"
COLOURS = "".join(f"property uchar {name}\n" for name in ("red", "green", "blue"))


def ascii_ply(before="", after="", more="", faces="", points=CLOUD):
    """`before` and `after` surround x, y and z in the header, and `more` ends each vertex."""
    axes = "".join(f"property float {axis}\n" for axis in "xyz")
    header = f"ply\nformat ascii 1.0\n{before}element vertex {len(points)}\n{axes}{after}"
    return f"{header}end_header\n" + "".join(f"{x} {y} {z}{more}\n" for x, y, z in points) + faces


@pytest.mark.parametrize(
    "parts",
    [
        {"before": "comment café\n"},
        {"after": "property int64 time\n", "more": f" {2**40}"},
        {"after": COLOURS, "more": " 300 0 0"},
        {"after": FACES, "faces": "3 0 1\n3 0 1 99\n"},
        {"after": FACES, "faces": "3 0 1 2\n"},
        {"points": CLOUD[[0, 1, 0]]},
        {"points": CLOUD[:0]},
    ],
    ids=["accent", "int64", "300", "broken faces", "missing face", "repeats", "empty"],
)
def test_ply_files_that_viewers_open(example, tmp_path, parts):
    pytest.importorskip("trimesh")
    (tmp_path / "cloud.ply").write_text(ascii_ply(**parts), "utf-8")
    read = example("common").read_cloud(tmp_path / "cloud.ply")
    assert read.tolist() == parts.get("points", CLOUD).tolist()


@pytest.mark.parametrize(
    "text",
    [
        "",
        ascii_ply()[:40],
        ascii_ply()[:-5],
        ascii_ply().replace("vertex 6", "vertex 7"),
        ascii_ply().replace("float z", "float depth"),
        ascii_ply().replace("float z", "quad z"),
        ascii_ply().replace("vertex", "point"),
    ],
    ids=["empty", "half a header", "half a vertex", "few vertices", "no z", "type", "no vertices"],
)
def test_a_damaged_ply_file_ends_the_demo_without_a_traceback(run, tmp_path, text):
    pytest.importorskip("trimesh")
    (tmp_path / "cloud.ply").write_text(text)
    with pytest.raises(SystemExit, match=r"cannot read .*cloud.ply: (expected|Not a ply)"):
        run("demo", tmp_path / "cloud.ply")


@pytest.mark.parametrize("across", [0.15, 3000])
def test_default_lengths_follow_the_cloud(run, tmp_path, across):
    sphere = torch.nn.functional.normalize(torch.randn(5000, 3), dim=1) * across / 2
    sphere[0], sphere[1], sphere[2:200] = torch.nan, 1000 * across, 0
    np.save(tmp_path / "cloud.npy", sphere.numpy())
    output = run("demo", tmp_path / "cloud.npy")
    assert 200 < number(output, "# voxels") < 2500
    assert 10 * 5000 < number(output, "# pairs") < 200 * 5000
    assert number(output, "--radius #") == 2 * number(output, "--voxel-size #")
    assert 200 < number(run("normals", tmp_path / "cloud.npy"), "# voxels with normals") < 2500


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros((3, 100)), "transpose it"),
        (np.zeros((3, 10)), "transpose it"),
        (np.zeros((4, 10)), "transpose it"),
        (np.zeros((5, 2)), "shape"),
        (with_fields("x", "y", "depth"), "expected the fields x, y and z, got x, y, depth"),
        (np.array([{}]), "objects"),
    ],
)
def test_a_bad_file_ends_the_demo_with_its_cause(run, tmp_path, array, message):
    np.save(tmp_path / "cloud.npy", array)
    with pytest.raises(SystemExit, match=f"cannot read .*cloud.npy: .*{message}"):
        run("demo", tmp_path / "cloud.npy")


def test_normals(run, example, device):
    assert number(run("normals", "--beams", 8), "# voxels with normals") > 1000
    sphere = torch.nn.functional.normalize(torch.randn(5000, 3, device=device), dim=1)
    normals = example("normals").estimate_normals(sphere + 10)
    assert (normals * sphere).sum(dim=1).abs().min() > 0.99


def test_icp(run):
    output = run("icp", "--beams", 24, "--steps", 20)
    assert (
        number(output, "before: points are # cm")
        > 100
        > 20 * number(output, "after: points are # cm")
    )


def test_clusters(run, example, device, tmp_path):
    assert number(run("clusters", "--beams", 16), "# clusters") > 10
    # Three balls float over a hillside.
    hill = torch.rand(20_000, 3) * 20
    hill[:, 2] = 0.15 * hill[:, 0]
    ball = torch.nn.functional.normalize(torch.randn(1000, 3), dim=1)
    points = torch.cat([hill, *[ball + torch.tensor([x, 10, 2 + 0.15 * x]) for x in (4, 10, 16)]])
    is_ground = example("clusters").find_ground(points.to(device), 0.25)
    assert is_ground[:20_000].all() and not is_ground[20_000:].any()
    for count, clusters in [(len(points), 3), (0, 0)]:
        np.save(tmp_path / "cloud.npy", points[:count].numpy())
        output = run("clusters", tmp_path / "cloud.npy", "--voxel-size", 0.25)
        assert f"ground, {clusters} clusters, 0 left as noise" in output


def test_sparse_convolution_learns(run):
    assert number(run("sparse_conv", "--beams", 6, "--steps", 25), "#% labelled") > 70


def test_sparse_convolution_equals_a_dense_one(example, device):
    module = example("sparse_conv")
    coords = voxelize(torch.rand(200, 3, device=device) * 8, 1.0).coords
    features = torch.randn(len(coords), 4, dtype=torch.float64, device=device)
    weight, (x, y, z) = features.new_empty(5, 4, 2, 2, 2).normal_(), coords.T
    dense = features.new_zeros(4, 8, 8, 8)
    dense[:, x, y, z] = features.T
    coarse = torch.nn.functional.conv3d(dense, weight, stride=2)
    expected = torch.nn.functional.conv_transpose3d(coarse, weight, stride=2)[:, x, y, z].T
    (_, down, _, up, _), taps = module.kernel_maps(coords), weight.flatten(2).permute(2, 1, 0)
    found = module.convolve(module.convolve(features, taps, down), taps.mT, up)
    torch.testing.assert_close(found, expected)


@pytest.mark.caching_allocator
def test_voxel_map(run, example, device):
    options = "--frames", 3, "--beams", 8, "--capacity", 30_000
    near, far = (run("voxel_map", *options, "--keep", keep) for keep in (9, 99))
    assert "3 of 3" in far and 0 < number(near, "# voxels") < number(far, "# voxels")
    module, points = example("voxel_map"), torch.randn(3000, 3, device=device) * 3
    world, points[7] = HashMap(1, torch.int32, 3, torch.float32, 4, device), torch.nan
    for frame in points.chunk(4):
        module.fuse(world, frame, points.new_zeros(3), 1.0, 4.1)
    kept = points[points.floor().norm(dim=1) < 4.1]
    expected = voxelize(kept, 1.0, features=kept)
    sums = world.lookup(expected.coords)
    assert len(world) == len(sums) and torch.equal(sums[:, 3].int(), expected.counts)
    torch.testing.assert_close(sums[:, :3] / sums[:, 3:], expected.features)


def test_the_scene_for_cpp_gives_a_nan_point_no_label(example, device):
    corners = torch.tensor([[0] * 3, [-(2**31)] * 3], dtype=torch.int32)
    scene = example("cpp.save_model").Scene(corners, torch.tensor([7, 8]), 1.0).to(device)
    labels, _ = scene(torch.tensor([[0.5] * 3, [torch.nan] * 3, [3.0] * 3], device=device))
    assert labels.tolist() == [7, -1, -1]


@pytest.mark.caching_allocator
def test_periodic_simulation_conserves_energy(run):
    assert number(run("periodic_md", "--cells", 4, "--steps", 200), "drift # an atom") < 0.01


def test_dam_break(run):
    output = run("dam_break", "--spacing", 0.08, "--seconds", 0.5)
    assert 1.5 < number(output, "front is at # m") < 3.3 and number(output, "by #%") < 3


def test_fit_potential(run):
    assert number(run("fit_potential", "--boxes", 2, "--steps", 3), "off by #%") < 5


def test_pointnet_learns(run):
    assert number(run("pointnet", "--steps", 40, "--points", 256), "#% of") > 70
