"""A grid of points that is built once and searched often."""

import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from ._derivatives import is_tracked
from ._stored_points import StoredPoints, snapshot
from .containers.atomic import atomic, uninterrupted
from .containers.locks import give_lock
from .containers.pickling import postponed
from .search import NearestNeighbors, Neighbors


class HashGrid(StoredPoints):
    """Points sorted into cells: build once, search often, rebuild in place.

    ``build`` and ``knn`` never wait for the device, so both can be captured in a CUDA graph. The
    grid follows the device and dtype of the points that it is given.

    >>> grid = HashGrid()
    >>> grid.build(torch.rand(1000, 3), cell_width=0.1)
    >>> grid.knn(0.1, 8, queries=torch.rand(5, 3)).index.shape
    torch.Size([5, 8])

    Args:
        dims: the buckets along x, y and z of NVIDIA Warp's grid. With them, each build also fills
            ``point_ids``, ``point_cells``, ``cell_starts`` and ``cell_ends`` exactly as Warp does.
            Searches give the same results for any ``dims``, and need none.

    State dicts, pickles and TorchScript files hold ``points``, ``cell_width`` and any ``batch``.
    Loading sorts them again, so a file depends on no layout.
    """

    _SETTING = "cell_width"
    _dims: list[int]

    def __init__(self, dims: Sequence[int] | None = None) -> None:
        super().__init__()
        give_lock(self)
        self._reset([] if dims is None else _checked_dims(dims), 0, torch.empty(0, 3))

    def _reset(self, dims: list[int], capacity: int, no_points: Tensor) -> None:
        self._dims = dims
        self._cell_width = 0.0
        self._capacity = capacity
        self._forget(no_points)

    @torch.jit.export
    @atomic
    def build(self, points: Tensor, cell_width: float, batch: Tensor | None = None) -> None:
        """Replaces the grid's content with a snapshot of ``points``.

        Gradients of later searches reach the tensor that was given here.

        Args:
            points: ``[N, D]``, as for :func:`radius_search`.
            cell_width: best the radius that will be searched. Any radius works, but one below 0.4
                or above 2 cell widths sorts the points again for each search.
            batch: an integer for each point, in any order. Neighbours share it.
        """
        if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript cannot compile the rest.
            if batch is None and self._rebuilt_in_place(points, cell_width):
                return
        cells = torch.ops.spatial_hash._hash_grid_build(points, cell_width, batch)
        arrays = snapshot(points, batch, cells)
        if len(self._dims) > 0:
            ids, buckets, starts, ends = torch.ops.spatial_hash._hash_grid_buckets(
                points, cell_width, batch, self._dims
            )
            arrays["ids"], arrays["buckets"] = ids, buckets
            arrays["starts"], arrays["ends"] = starts, ends
        tracked = points.clone() if is_tracked(points) else None
        self._replace(arrays, tracked, float(cell_width))

    @torch.jit.unused
    def _rebuilt_in_place(self, points: Tensor, cell_width: float) -> bool:
        """For points that have only moved, one operator changes all that must change."""
        if self._dims or not self._has_stored_alike(points):
            return False
        if not isinstance(cell_width, float) or cell_width != self._cell_width:
            return False
        torch.ops.spatial_hash._hash_grid_rebuild(points, cell_width, self._table, self._points)
        return True

    @uninterrupted
    def _replace(self, arrays: dict[str, Tensor], tracked: Tensor | None, width: float) -> None:
        places = self._store(arrays, tracked)
        if len(self._dims) > 0:
            self._buckets = [places["ids"], places["buckets"], places["starts"], places["ends"]]
        self._cell_width = width

    @torch.jit.export
    @atomic
    def search(
        self,
        radius: float,
        queries: Tensor | None = None,
        query_batch: Tensor | None = None,
        metric: str = "L2",
        inclusive: bool = True,
        exclude_self: bool = False,
        return_distances: bool = False,
        squared: bool = False,
        sort: str | None = None,
        index_dtype: torch.dtype = torch.int32,
    ) -> Neighbors:
        """:func:`radius_search` among the points of the last build."""
        index, row_splits, distances = torch.ops.spatial_hash._radius_search_v2(
            self._built_points(), radius, queries, self._batch, query_batch, metric, inclusive,
            exclude_self, return_distances, squared, sort, index_dtype, self._table,
            self._cell_width,
        )  # fmt: skip
        return Neighbors(index, row_splits, distances)

    @torch.jit.export
    @atomic
    def knn(
        self,
        radius: float,
        k: int,
        queries: Tensor | None = None,
        query_batch: Tensor | None = None,
        metric: str = "L2",
        inclusive: bool = True,
        exclude_self: bool = False,
        keep: str = "nearest",
        squared: bool = False,
    ) -> NearestNeighbors:
        """:func:`radius_knn` among the points of the last build."""
        index, counts, distances, truncated = torch.ops.spatial_hash._radius_knn_v2(
            self._built_points(), radius, k, queries, self._batch, query_batch, metric, inclusive,
            exclude_self, keep, squared, self._table, self._cell_width,
        )  # fmt: skip
        return NearestNeighbors(index, counts, distances, truncated)

    @property
    def dims(self) -> tuple[int, int, int]:
        """As given, or else a cube of about one bucket for each point."""
        if len(self._dims) > 0:
            return self._dims[0], self._dims[1], self._dims[2]
        side = max(math.floor(self._points.shape[0] ** (1 / 3) + 0.5), 1)
        return side, side, side

    @property
    def point_ids(self) -> Tensor:
        """The points' int32 indices, by bucket, then by batch item, then ascending."""
        return self._warp_arrays()[0]

    @property
    def point_cells(self) -> Tensor:
        """The int32 bucket of each of ``point_ids``."""
        return self._warp_arrays()[1]

    @property
    def cell_starts(self) -> Tensor:
        """Bucket ``b`` owns ``point_ids[cell_starts[b]:cell_ends[b]]``. Int32, and 0 if empty."""
        return self._warp_arrays()[2]

    @property
    def cell_ends(self) -> Tensor:
        """See ``cell_starts``."""
        return self._warp_arrays()[3]

    @atomic
    def _warp_arrays(self) -> list[Tensor]:
        if len(self._buckets) > 0:
            return self._buckets
        # Builds without `dims` skip these arrays, since no search needs them.
        x, y, z = self.dims
        width = self._cell_width if self._is_built else 1.0
        ids, buckets, starts, ends = torch.ops.spatial_hash._hash_grid_buckets(
            self._points, width, self._batch, [x, y, z]
        )
        return [ids, buckets, starts, ends]

    def extra_repr(self) -> str:
        return f"dims={self.dims if self._dims else None}, points={len(self._points)}"

    @atomic
    @uninterrupted
    def _restore(self, points: Tensor, batch: Tensor | None, cell_width: float) -> None:
        if cell_width == 0:
            self._reset(self._dims, self._capacity, points.new_empty([0, 3]))
        else:
            self.build(points, cell_width, batch)

    # Later releases must read this tuple: pickles and TorchScript files hold it.
    @torch.jit.export
    @atomic
    def __getstate__(self) -> tuple[list[int], int, Tensor, Tensor | None, float, bool]:
        points, batch = self._copies()
        return self._dims, self._capacity, points, batch, self._cell_width, self.training

    @torch.jit.export
    def __setstate__(
        self, state: tuple[list[int], int, Tensor, Tensor | None, float, bool]
    ) -> None:
        if not torch.jit.is_scripting():
            if postponed(self, HashGrid, state):
                return
            torch.nn.Module.__init__(self)
            give_lock(self)
        dims, capacity, points, batch, cell_width, training = state
        self.training = training
        self._reset(dims, 0, points)
        self._restore(points, batch, cell_width)
        # After the build, so that no file can make loading take much memory.
        self.reserve(capacity)

    def _noun(self) -> str:
        return "grid"

    def _setting(self) -> Tensor:
        return torch.tensor(self._cell_width, dtype=torch.float64, device="cpu")


def _checked_dims(dims: Sequence[int]) -> list[int]:
    try:
        checked = [operator.index(dim) for dim in dims]
    except TypeError:
        raise TypeError(f"dims must be three integers, got {dims!r}") from None
    if len(checked) != 3 or min(checked) < 1 or math.prod(checked) >= 2**31:
        raise ValueError(
            f"dims must be three positive integers with a product below 2^31, got {dims!r}"
        )
    return checked
