"""A grid of points that is built once and searched often."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._derivatives import is_tracked
from .containers.atomic import atomic, uninterrupted
from .containers.checkpoints import guard_checkpoints
from .containers.locks import give_lock
from .containers.pickling import keep_for_spawned_process, postponed
from .search import NearestNeighbors, Neighbors


class HashGrid(torch.nn.Module):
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

    State dicts, pickles and TorchScript files hold the points, their batch and the cell width.
    Loading sorts them again, so a file depends on no layout.
    """

    # The state is in plain attributes. As buffers, `half()` would round the points, and
    # DistributedDataParallel would overwrite each rank's cloud with the first rank's.
    _dims: list[int]
    _batch: Tensor | None
    _tracked: Tensor | None
    _buckets: list[Tensor]
    _storage: dict[str, Tensor]

    def __init__(self, dims: Sequence[int] | None = None) -> None:
        super().__init__()
        give_lock(self)
        self._reset([] if dims is None else _checked_dims(dims), 0, torch.empty(0, 3))

    def _reset(self, dims: list[int], capacity: int, no_points: Tensor) -> None:
        self._dims = dims
        self._capacity = capacity
        self._points = no_points
        self._batch = None
        # Zero until the first build.
        self._cell_width = 0.0
        self._cells = no_points.int()
        self._buckets = torch.jit.annotate(list[Tensor], [])
        # The points again, as part of autograd's graph.
        self._tracked = None
        # The memory that the tensors above are views of.
        self._storage = torch.jit.annotate(dict[str, Tensor], {})

    @torch.jit.export
    @atomic
    def reserve(self, num_points: int) -> None:
        """Makes room for ``num_points``, so that builds of up to that many use the same memory.

        It never shrinks. The next build takes the memory, on the device of its points. A CUDA graph
        that holds this grid must be captured again after the grid has grown.
        """
        if num_points < 0 or num_points > 1 << 30:
            raise ValueError(f"num_points must be from 0 to {1 << 30}, got {num_points}")
        if num_points > max(self._capacity, self._points.shape[0]):
            self._storage.clear()
        self._capacity = max(self._capacity, int(num_points))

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
        cells = torch.ops.spatial_hash._hash_grid_build(points, cell_width, batch)
        # The points and batch come first, since they may be views of the arrays that follow.
        arrays = {"points": points.detach()}
        if batch is not None:
            arrays["batch"] = batch
        arrays["cells"] = cells
        if len(self._dims) > 0:
            ids, buckets, starts, ends = torch.ops.spatial_hash._hash_grid_buckets(
                points, cell_width, batch, self._dims
            )
            arrays["ids"], arrays["buckets"] = ids, buckets
            arrays["starts"], arrays["ends"] = starts, ends
        tracked = points.clone() if is_tracked(points) else None
        self._replace(arrays, tracked, float(cell_width))

    @uninterrupted
    def _replace(self, arrays: dict[str, Tensor], tracked: Tensor | None, width: float) -> None:
        places: dict[str, Tensor] = {}
        for name, values in arrays.items():
            places[name] = self._place(name, values, arrays["points"])
        # Nothing has changed so far, and nothing below can run out of memory.
        for name, values in arrays.items():
            places[name].copy_(values)
        self._points, self._cells = places["points"], places["cells"]
        self._batch = places.get("batch")
        if len(self._dims) > 0:
            self._buckets = [places["ids"], places["buckets"], places["starts"], places["ends"]]
        self._tracked = tracked
        self._cell_width = width

    def _place(self, name: str, values: Tensor, points: Tensor) -> Tensor:
        """Memory for ``values``, at the address of the last ones if they fit there."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return torch.empty_like(values)
        storage = self._storage.get(name)
        if storage is None or not _can_hold(storage, values):
            spare = max(self._capacity - points.shape[0], 0)
            # The number of buckets grows in steps.
            room = values.numel() + (_per_point(name, points) * (spare + 256) if spare > 0 else 0)
            storage = values.new_empty(room)
            self._storage[name] = storage
        strides = [1] if values.dim() == 1 else [values.shape[1], 1]
        return storage.as_strided(values.shape, strides)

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
            exclude_self, return_distances, squared, sort, index_dtype, self._cells,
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
            exclude_self, keep, squared, self._cells, self._cell_width,
        )  # fmt: skip
        return NearestNeighbors(index, counts, distances, truncated)

    def _built_points(self) -> Tensor:
        if self._cell_width == 0:
            raise RuntimeError("the grid has no points yet: call build first")
        tracked = self._tracked
        return self._points if tracked is None else tracked

    @property
    def dims(self) -> tuple[int, int, int]:
        """As given, or else a cube of about one bucket for each point."""
        if len(self._dims) > 0:
            return self._dims[0], self._dims[1], self._dims[2]
        side = max(math.floor(self._points.shape[0] ** (1 / 3) + 0.5), 1)
        return side, side, side

    @property
    def point_ids(self) -> Tensor:
        """Int32 ``[N]``: the points' indices, by bucket, then by batch item, then ascending."""
        return self._warp_arrays()[0]

    @property
    def point_cells(self) -> Tensor:
        """Int32 ``[N]``: the bucket of ``point_ids[k]``."""
        return self._warp_arrays()[1]

    @property
    def cell_starts(self) -> Tensor:
        """Int32: bucket ``b`` owns ``point_ids[cell_starts[b]:cell_ends[b]]``; 0 if it is empty."""
        return self._warp_arrays()[2]

    @property
    def cell_ends(self) -> Tensor:
        """Int32: see ``cell_starts``."""
        return self._warp_arrays()[3]

    @atomic
    def _warp_arrays(self) -> list[Tensor]:
        if len(self._buckets) > 0:
            return self._buckets
        # Builds without `dims` skip these arrays, since no search needs them.
        x, y, z = self.dims
        width = self._cell_width if self._cell_width > 0 else 1.0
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
        # Clones leave the reserved memory out of the file.
        batch = self._batch
        batch = None if batch is None else batch.clone()
        points = self._points.clone()
        if not torch.jit.is_scripting():
            keep_for_spawned_process((points, batch))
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

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        guard_checkpoints()
        _, _, points, batch, cell_width, _ = self.__getstate__()
        destination[prefix + "points"] = points
        destination[prefix + "cell_width"] = torch.tensor(
            cell_width, dtype=torch.float64, device="cpu"
        )
        if batch is not None:
            destination[prefix + "batch"] = batch

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        others = dict(state_dict)
        state = {
            name: others.pop(prefix + name, None) for name in ("points", "cell_width", "batch")
        }
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if missing := [prefix + name for name in ("points", "cell_width") if state[name] is None]:
            missing_keys += missing
            return
        try:
            points, batch = state["points"].detach(), state["batch"]
            if not local_metadata.get("assign_to_params_buffers"):
                points = points.to(self._points.device)
            batch = None if batch is None else batch.to(points.device)
            self._restore(points, batch, float(state["cell_width"]))
        except (AttributeError, RuntimeError, ValueError) as error:
            error_msgs.append(f"cannot load the HashGrid at {prefix!r}: {error}")

    @atomic
    @uninterrupted
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "HashGrid":
        # Casts leave integers alone, so this learns the device and nothing else.
        device = fn(self._cells.new_empty(0)).device
        if device == self._points.device:
            return self
        if self._points.is_meta:
            # It had no points, only their shape.
            self._reset(self._dims, self._capacity, torch.empty(0, 3, device=device))
            return self
        tensors = {
            name: getattr(self, name) for name in ("_points", "_batch", "_cells", "_tracked")
        }
        moved = {name: tensor.to(device) for name, tensor in tensors.items() if tensor is not None}
        buckets = [array.to(device) for array in self._buckets]
        vars(self).update(moved, _buckets=buckets, _storage={})
        return self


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


def _per_point(name: str, points: Tensor) -> int:
    """The most elements that one more point adds to an array."""
    if name == "cells":
        # A record, a batch item and two buckets.
        return max(points.element_size(), 4) + 4
    if name == "points":
        return points.shape[1]
    return 0 if name in ["starts", "ends"] else 1


def _can_hold(storage: Tensor, values: Tensor) -> bool:
    if storage.dtype != values.dtype or storage.device != values.device:
        return False
    # What was made in inference mode can be written only in that mode.
    if storage.is_inference() and not torch.empty(0).is_inference():
        return False
    return storage.numel() >= values.numel()
