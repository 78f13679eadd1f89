"""What `HashGrid` and `PointTree` share: a snapshot of points that moves, saves and rebuilds."""

from collections.abc import Callable
from inspect import get_annotations
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from ._derivatives import is_tracked
from .containers.atomic import atomic, uninterrupted
from .containers.checkpoints import guard_checkpoints
from .containers.pickling import keep_for_spawned_process

Stored = TypeVar("Stored", bound="StoredPoints")


def snapshot(points: Tensor, batch: Tensor | None, table: Tensor) -> dict[str, Tensor]:
    """The points and batch come first, since they may be views of the arrays that follow."""
    arrays = {"points": points.detach()}
    if batch is not None:
        arrays["batch"] = batch
    arrays["table"] = table
    return arrays


class StoredPoints(torch.nn.Module):
    """A subclass has a `_noun` for errors, and one number in state dicts, named `_SETTING`.

    That is zero until the first build. `_setting` gives it, and `_restore` builds again with it.
    """

    # The state is in plain attributes. As buffers, `half()` would round the points, and
    # DistributedDataParallel would overwrite each rank's cloud with the first rank's.
    _capacity: int
    _batch: Tensor | None
    _tracked: Tensor | None
    _buckets: list[Tensor]
    _storage: dict[str, Tensor]

    if TYPE_CHECKING:
        _SETTING: str

        def _noun(self) -> str: ...
        def _setting(self) -> Tensor: ...
        def _restore(self, points: Tensor, batch: Tensor | None, setting: float, /) -> None: ...

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # TorchScript reads only a class's own.
        for base in reversed(cls.__bases__):
            if issubclass(base, StoredPoints):
                cls.__annotations__ = get_annotations(base) | get_annotations(cls)

    def _forget(self, no_points: Tensor) -> None:
        self._is_built = False
        self._points = no_points
        self._batch = None
        self._table = no_points.int()
        # A grid's arrays in Warp's layout.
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
        that holds this module must be captured again after it has grown.
        """
        if num_points < 0 or num_points > 1 << 30:
            raise ValueError(f"num_points must be from 0 to {1 << 30}, got {num_points}")
        if num_points > max(self._capacity, self._points.shape[0]):
            self._storage.clear()
        self._capacity = max(self._capacity, int(num_points))

    def _store(self, arrays: dict[str, Tensor], tracked: Tensor | None) -> dict[str, Tensor]:
        places: dict[str, Tensor] = {}
        for name, values in arrays.items():
            places[name] = self._place(name, values, arrays["points"])
        # Nothing has changed so far, and nothing below can run out of memory.
        for name, values in arrays.items():
            places[name].copy_(values)
        self._points, self._table = places["points"], places["table"]
        self._batch = places.get("batch")
        self._tracked = tracked
        self._is_built = True
        return places

    def _place(self, name: str, values: Tensor, points: Tensor) -> Tensor:
        """Memory for ``values``, at the address of the last ones if they fit there."""
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return torch.empty_like(values)
        storage = self._storage.get(name)
        if storage is None or not _can_hold(storage, values):
            spare = max(self._capacity - points.shape[0], 0)
            # A table grows in steps.
            room = values.numel() + (_per_point(name, points) * (spare + 256) if spare > 0 else 0)
            storage = values.new_empty(room)
            self._storage[name] = storage
        strides = [1] if values.dim() == 1 else [values.shape[1], 1]
        return storage.as_strided(values.shape, strides)

    @torch.jit.unused
    def _has_stored_alike(self, points: Tensor) -> bool:
        """Whether a build of ``points`` with no batch would use the very tensors of the last."""
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if is_traced or type(points) is not Tensor or is_tracked(points):
            return False
        held, storage = self._points, self._storage.get("table")
        if storage is None or self._batch is not None or self._tracked is not None:
            return False
        # These have no memory of their own, also after the transform that made them.
        if any(map(torch._C._functorch.is_functorch_wrapped_tensor, (points, held, storage))):
            return False
        is_alike = held.shape == points.shape and _can_hold(held, points) and not held.is_meta
        return (
            is_alike
            and _can_hold(storage, self._table)
            and storage.data_ptr() == self._table.data_ptr()
        )

    def _built_points(self) -> Tensor:
        if not self._is_built:
            raise RuntimeError(f"the {self._noun()} has no points yet: call build first")
        tracked = self._tracked
        return self._points if tracked is None else tracked

    def _copies(self) -> tuple[Tensor, Tensor | None]:
        """The points and batch for a file, without the reserved memory."""
        batch = self._batch
        batch = None if batch is None else batch.clone()
        points = self._points.clone()
        if not torch.jit.is_scripting():
            keep_for_spawned_process((points, batch))
        return points, batch

    @atomic
    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        guard_checkpoints()
        points, batch = self._copies()
        destination[prefix + "points"] = points
        destination[prefix + self._SETTING] = self._setting()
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
        needed = ["points", self._SETTING]
        state = {name: others.pop(prefix + name, None) for name in [*needed, "batch"]}
        super()._load_from_state_dict(
            others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if missing := [prefix + name for name in needed if state[name] is None]:
            missing_keys += missing
            return
        try:
            points, batch = state["points"].detach(), state["batch"]
            if not local_metadata.get("assign_to_params_buffers"):
                points = points.to(self._points.device)
            batch = None if batch is None else batch.to(points.device)
            self._restore(points, batch, float(state[self._SETTING]))
        except (AttributeError, RuntimeError, ValueError) as error:
            error_msgs.append(f"cannot load the {type(self).__name__} at {prefix!r}: {error}")

    @atomic
    @uninterrupted
    def _apply(self: Stored, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Stored:
        # Casts leave integers alone, so this learns the device and nothing else.
        device = fn(self._table.new_empty(0)).device
        if device == self._points.device:
            return self
        if self._points.is_meta:
            # It had no points, only their shape.
            self._restore(torch.empty(0, 3, device=device), None, 0.0)
            return self
        tensors = {
            name: getattr(self, name) for name in ("_points", "_batch", "_table", "_tracked")
        }
        moved = {name: tensor.to(device) for name, tensor in tensors.items() if tensor is not None}
        buckets = [array.to(device) for array in self._buckets]
        vars(self).update(moved, _buckets=buckets, _storage={})
        return self


def _per_point(name: str, points: Tensor) -> int:
    """The most elements that one more point adds to an array."""
    if name == "table":
        # A record, a batch item, and two buckets or a share of the boxes.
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
