"""What the examples share: their options, reading a cloud, and drawing one."""

import argparse
import math
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.collections import PathCollection
from matplotlib.colors import ListedColormap
from torch import Tensor

import lidar

plt.style.use("dark_background")
# Without the ends that would vanish against black.
HEIGHTS = ListedColormap(plt.cm.turbo(np.linspace(0.1, 0.92, 48)))
HEAT = ListedColormap(plt.cm.plasma(np.linspace(0.15, 1, 48)))


def parser(description: str | None, name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, default=Path(f"out/{name}.png"), help="the picture")
    return parser


def add_scan_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", type=Path, help=".npy or .ply; default: a simulated scan"
    )
    parser.add_argument("--beams", type=int, default=96, help="of the simulated scan")
    parser.add_argument("--voxel-size", type=float, help="default: from the spacing of the points")


def load_scan(options: argparse.Namespace) -> Tensor:
    """The cloud that the options name, on their device. A bad file ends the program."""
    if options.file is None:
        return lidar.scan(beams=options.beams).to(options.device)
    try:
        return read_cloud(options.file).to(options.device)
    except (OSError, ValueError, EOFError, MemoryError) as error:
        sys.exit(f"cannot read {options.file}: {error}")


def read_cloud(path: Path) -> Tensor:
    """`[N, 3]`: the fields x, y and z, or else the first three columns."""
    if path.suffix.lower() == ".ply":
        array = _ply_vertices(path)
    elif path.suffix.lower() == ".npy":
        array = np.lib.format.open_memmap(path, mode="r")
    else:
        raise ValueError("expected a .npy or .ply file")
    if array.dtype.names:
        names = {name.lower(): name for name in array.dtype.names}
        if not set("xyz") <= set(names):
            raise ValueError(f"expected the fields x, y and z, got {', '.join(array.dtype.names)}")
        array = np.stack([array[names[axis]].ravel() for axis in "xyz"], axis=1)
    if array.ndim < 2 or array.shape[-1] < 3 or array.dtype.kind not in "fiu":
        raise ValueError(
            f"expected numbers of shape [N, 3 or more], got {array.dtype} {array.shape}"
        )
    rows, columns = math.prod(array.shape[:-1]), array.shape[-1]
    if columns > max(16, rows) or (array.ndim == 2 and 3 <= rows < columns):
        raise ValueError(f"expected a row for each point, got shape {array.shape}: transpose it")
    real = np.float32 if np.can_cast(array.dtype, np.float32) else np.float64
    return torch.from_numpy(np.array(array[..., :3], dtype=real, order="C").reshape(-1, 3))


def _ply_vertices(path: Path) -> np.ndarray:
    from trimesh.exchange.ply import load_ply

    try:
        # Values that overflow their declared type are of no account outside x, y and z.
        with path.open("rb") as file, np.errstate(invalid="ignore"):
            mesh = load_ply(file, fix_texture=False, skip_materials=True)
        declared = mesh["metadata"]["_ply_raw"]["vertex"]["length"]
    except (LookupError, TypeError) as error:
        raise ValueError(f"expected a PLY file of vertices with x, y and z ({error!r})") from error
    vertices = mesh.get("vertices", np.empty((0, 3)))
    if len(vertices) != declared or vertices.dtype == object:
        raise ValueError(f"expected {declared} whole vertices: it is cut short or damaged")
    return vertices


def voxel_size_for(points: Tensor) -> float:
    """The power of two nearest to the distance from a typical point to its 16th neighbour."""
    points = points[points.isfinite().all(dim=1)].double()
    reaches = []
    for point in points[:: len(points) // 64 + 1]:
        distances = (points - point).norm(dim=1)
        distances = distances[(distances > 0) & distances.isfinite()]
        if len(distances) > 0:
            reaches.append(float(distances.kthvalue(min(16, len(distances) // 8 + 1)).values))
    return 2.0 ** round(math.log2(np.median(reaches))) if reaches else 1.0


def draw_cloud(
    panel: plt.Axes, points: Tensor, colours: Tensor, title: str, **style
) -> PathCollection:
    """Draws the bulk of a cloud from above and to one side, with z up."""
    turn, tilt = math.radians(-55), math.radians(32)
    right = torch.tensor([math.cos(turn), math.sin(turn), 0])
    ahead = torch.tensor([-math.sin(turn), math.cos(turn), 0])
    z = torch.tensor([0.0, 0, 1])
    camera = [
        right,
        ahead * math.sin(tilt) + z * math.cos(tilt),
        z * math.sin(tilt) - ahead * math.cos(tilt),
    ]
    view = (points.cpu().double() @ torch.stack(camera, dim=1).double()).numpy()
    order = view[:, 2].argsort()[:: len(view) // 500_000 + 1]
    style = {"s": min(max(200_000 / max(len(view), 1), 1.6), 6), "linewidths": 0, **style}
    drawn = panel.scatter(*view[order, :2].T, c=colours.cpu().numpy()[order], **style)
    if len(view) > 0:
        low, high = np.quantile(view[:, :2], [0.01, 0.99], axis=0)
        margin = 0.06 * (high - low).max() or 1
        panel.set(
            xlim=(low[0] - margin, high[0] + margin), ylim=(low[1] - margin, high[1] + margin)
        )
    panel.set(title=title, aspect="equal")
    panel.set_axis_off()
    return drawn


def save_labelled(points: Tensor, labels: Tensor, title: str, path: Path) -> None:
    """A picture of a simulated scan, with a colour for each of its three classes."""
    figure, panel = plt.subplots(figsize=(12, 7), layout="constrained")
    palette = torch.tensor([[0.35, 0.5, 0.85], [1.0, 0.7, 0.3], [0.3, 0.9, 0.5]])
    draw_cloud(panel, points, palette[labels.cpu()], title)
    save(figure, path)


def save(figure: plt.Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110, bbox_inches="tight")
    print(f"wrote {path}")
