"""Makes PyTorch Geometric's own functions, transforms and models use the drop-ins."""

import functools
import importlib
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import torch_cluster


def install() -> None:
    """Serves PyG's ``fps``, ``knn``, ``knn_graph``, ``radius``, ``radius_graph``, ``nearest`` and
    ``voxel_grid``, and all that it builds on them, with no torch_cluster or pyg-lib.

    It changes PyG for the whole process, so call it anywhere before a model is built, scripted or
    loaded. A second call does nothing. Where those libraries are installed, their other calls stay.

    Raises:
        ImportError: without ``torch_geometric`` 2.7 or later.
    """
    _installed()


@functools.cache
def _installed() -> torch.library.Library | None:
    """The cache keeps the library, and so its operators, alive."""
    # First, since it loads pyg-lib, whose schemas may be defined only once.
    pyg = importlib.import_module("torch_geometric")
    version = tuple(int(part) for part in re.findall(r"\d+", pyg.__version__)[:2])
    if version < (2, 7):
        raise ImportError(f"install needs torch_geometric 2.7 or later, got {pyg.__version__}")
    if not hasattr(pyg.typing, "WITH_GRID_CLUSTER"):
        _rebind_names()
        pyg.typing.WITH_TORCH_CLUSTER_BATCH_SIZE = True
        return None
    library = torch.library.Library("pyg", "FRAGMENT")
    for schema, (kernel, fake) in _OPERATORS.items():
        name = schema.split("(")[0]
        if not hasattr(torch.ops.pyg, name):
            is_random = [torch.Tag.nondeterministic_seeded] if name == "fps" else []
            library.define(schema, tags=[torch.Tag.cudagraph_unsafe, *is_random])
        # A composite kernel would lose to pyg-lib's.
        for device in ("CPU", "CUDA"):
            library.impl(name, kernel, device, allow_override=True)
        torch.library.register_fake(f"pyg::{name}", fake, lib=library, allow_override=True)
        setattr(pyg.typing, f"WITH_{name.upper()}", True)
    return library


def _rebind_names() -> None:
    """PyG 2.7 takes torch_cluster's names as it is imported."""
    for module, name, ours in [
        ("pool", "torch_cluster", torch_cluster),
        ("pool.voxel_grid", "grid_cluster", torch_cluster.grid_cluster),
        ("conv.edge_conv", "knn", torch_cluster.knn),
        ("conv.gravnet_conv", "knn", torch_cluster.knn),
        ("conv.x_conv", "knn_graph", torch_cluster.knn_graph),
    ]:
        setattr(importlib.import_module(f"torch_geometric.nn.{module}"), name, ours)


def _batches(
    x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    if ptr_x is None and ptr_y is None:
        return None, None
    return _batch("ptr_x", x, ptr_x, -1), _batch("ptr_y", y, ptr_y, -2)


def _batch(name: str, points: Tensor, ptr: Tensor | None, outside: int) -> Tensor:
    """Each row's example, counted from 1. The two sides' rows that are in none must not meet."""
    if ptr is None:
        return points.new_ones(points.shape[0], dtype=torch.int64)
    if ptr.dim() != 1 or ptr.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must be int32 or int64 [B + 1], got {ptr.dtype} {ptr.shape}")
    rows = torch.arange(points.shape[0], device=points.device)
    batch = torch.bucketize(rows, ptr.to(points.device).contiguous(), right=True)
    return batch.where((batch > 0) & (batch < ptr.shape[0]), outside)


# The dispatcher leaves out trailing arguments that have their defaults.


def _knn(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    k: int = 1,
    cosine: bool = False,
    num_workers: int = 1,
) -> Tensor:
    return torch_cluster.knn(x, y, k, *_batches(x, y, ptr_x, ptr_y), cosine)


def _radius(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None = None,
    ptr_y: Tensor | None = None,
    r: float = 1.0,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    ignore_same_index: bool = False,
) -> Tensor:
    batches = _batches(x, y, ptr_x, ptr_y)
    return torch_cluster.radius(x, y, r, *batches, max_num_neighbors, 1, None, ignore_same_index)


def _fps(src: Tensor, ptr: Tensor, ratio: float = 0.5, random_start: bool = True) -> Tensor:
    return torch_cluster.fps(src, None, ratio, random_start, None, ptr)


def _nearest(
    x: Tensor, y: Tensor, ptr_x: Tensor | None = None, ptr_y: Tensor | None = None
) -> Tensor:
    return torch_cluster._nearest(x, y, *_batches(x, y, ptr_x, ptr_y))


def _some_pairs(points: Tensor, *arguments: object, **options: object) -> Tensor:
    return points.new_empty(2, torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _some_rows(points: Tensor, *arguments: object, **options: object) -> Tensor:
    return points.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _each_row(points: Tensor, *arguments: object, **options: object) -> Tensor:
    return points.new_empty(points.shape[0], dtype=torch.int64)


# pyg-lib's schemas, each with a kernel and a fake.
_OPERATORS: dict[str, tuple[Callable[..., Tensor], Callable[..., Any]]] = {
    "knn(Tensor x, Tensor y, Tensor? ptr_x=None, Tensor? ptr_y=None, int k=1, bool cosine=False, "
    "int num_workers=1) -> Tensor": (_knn, _some_pairs),
    "radius(Tensor x, Tensor y, Tensor? ptr_x=None, Tensor? ptr_y=None, float r=1.0, "
    "int max_num_neighbors=32, int num_workers=1, bool ignore_same_index=False) -> Tensor": (
        _radius,
        _some_pairs,
    ),
    "fps(Tensor src, Tensor ptr, float ratio=0.5, bool random_start=True) -> Tensor": (
        _fps,
        _some_rows,
    ),
    "nearest(Tensor x, Tensor y, Tensor? ptr_x=None, Tensor? ptr_y=None) -> Tensor": (
        _nearest,
        _each_row,
    ),
    "grid_cluster(Tensor pos, Tensor size, Tensor? start=None, Tensor? end=None) -> Tensor": (
        torch_cluster.grid_cluster,
        _each_row,
    ),
}
