"""A tree of points that is built once and asked for nearest neighbours often."""

import math

import torch
from torch import Tensor

from ._derivatives import is_tracked
from ._stored_points import StoredPoints, snapshot
from .containers.atomic import atomic, uninterrupted
from .containers.locks import give_lock
from .containers.pickling import postponed
from .search import NearestNeighbors, split_radius


class PointTree(StoredPoints):
    """Points sorted into a tree: build once, then find the nearest at any distance.

    Neither ``build`` nor ``knn`` waits for the device, so both can be captured in a CUDA graph. The
    tree follows the device and dtype of the points that it is given.

    >>> tree = PointTree()
    >>> tree.build(torch.rand(1000, 3))
    >>> tree.knn(8, queries=torch.rand(5, 3)).index.shape
    torch.Size([5, 8])

    State dicts, pickles and TorchScript files hold ``points``, ``has_tree`` and any ``batch``.
    Loading sorts them again, so a file depends on no layout.
    """

    _SETTING = "has_tree"

    def __init__(self) -> None:
        super().__init__()
        give_lock(self)
        self._capacity = 0
        self._forget(torch.empty(0, 3))

    @torch.jit.export
    @atomic
    def build(self, points: Tensor, batch: Tensor | None = None) -> None:
        """Replaces the tree's content with a snapshot of ``points``.

        Gradients of later searches reach the tensor that was given here.

        Args:
            points: ``[N, D]``, as for :func:`knn`.
            batch: an integer for each point, in any order. Neighbours share it.
        """
        arrays = snapshot(points, batch, torch.ops.spatial_hash._point_tree_build(points, batch))
        self._replace(arrays, points.clone() if is_tracked(points) else None)

    @uninterrupted
    def _replace(self, arrays: dict[str, Tensor], tracked: Tensor | None) -> None:
        self._store(arrays, tracked)

    @torch.jit.export
    @atomic
    def knn(
        self,
        k: int,
        queries: Tensor | None = None,
        query_batch: Tensor | None = None,
        radius: float | int | Tensor = math.inf,
        metric: str = "L2",
        exclude_self: bool = False,
        squared: bool = False,
        index_dtype: torch.dtype = torch.int32,
    ) -> NearestNeighbors:
        """:func:`knn` among the points of the last build.

        Args:
            radius: farther points are no neighbours. A number, or a tensor ``[Q]``.
        """
        number, radii = split_radius(radius, self._points, queries)
        index, counts, distances, truncated = torch.ops.spatial_hash._knn(
            self._built_points(), k, queries, self._batch, query_batch, metric, exclude_self,
            squared, index_dtype, self._table, None if number == math.inf else number, radii,
        )  # fmt: skip
        return NearestNeighbors(index, counts, distances, truncated)

    def extra_repr(self) -> str:
        return f"points={len(self._points)}"

    def _noun(self) -> str:
        return "tree"

    def _setting(self) -> Tensor:
        return torch.tensor(self._is_built, device="cpu")

    @atomic
    @uninterrupted
    def _restore(self, points: Tensor, batch: Tensor | None, is_built: float) -> None:
        if is_built == 0:
            self._forget(points.new_empty([0, 3]))
        else:
            self.build(points, batch)

    # Later releases must read this tuple: pickles and TorchScript files hold it.
    @torch.jit.export
    @atomic
    def __getstate__(self) -> tuple[int, Tensor, Tensor | None, bool, bool]:
        points, batch = self._copies()
        return self._capacity, points, batch, self._is_built, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[int, Tensor, Tensor | None, bool, bool]) -> None:
        if not torch.jit.is_scripting():
            if postponed(self, PointTree, state):
                return
            torch.nn.Module.__init__(self)
            give_lock(self)
        capacity, points, batch, is_built, training = state
        self.training = training
        self._capacity = 0
        self._forget(points)
        self._restore(points, batch, float(is_built))
        # After the build, so that no file can make loading take much memory.
        self.reserve(capacity)
