"""What `HashMap`, `HashSet` and `HashEmbedding` share: queries, growth, copying and loading."""

import copy
import math
import operator
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting
from torch.jit import is_scripting, is_tracing

from .._arguments import checked_arguments
from .atomic import atomic, uncompiled, uninterrupted
from .checkpoints import guard_checkpoints
from .diagnostics import Diagnosed
from .key_index import KeyIndex, format_version
from .locks import give_lock
from .pickling import postponed, safe_from_threads
from .rows import padded, padded_gradient
from .stored_state import checked_state
from .tracing import record_growth

Shape = int | Sequence[int]
Device = str | int | torch.device | None
Self = TypeVar("Self", bound="Container")


def as_shape(name: str, shape: Shape) -> list[int]:
    try:
        extents = list(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    except TypeError:
        raise TypeError(f"{name} must be an int or a tuple of ints, got {shape!r}") from None
    if any(extent < 1 for extent in extents):
        raise ValueError(f"{name} must have positive extents, got {shape!r}")
    return extents


class Container(Diagnosed):
    """Keys with rows. Subclasses add the tensors that those rows index."""

    __constants__ = ["grow", "_max_capacity"]  # noqa: RUF012
    __jit_unused_properties__ = ["device", "backend", "is_cpu", "is_cuda"]  # noqa: RUF012

    _key_shape: list[int]
    if TYPE_CHECKING:  # TorchScript would try to read these annotations.
        _lock: threading.RLock
        _threads: set[int]

    @checked_arguments
    def __init__(
        self,
        capacity: int,
        key_dtype: torch.dtype,
        key_shape: Shape,
        device: Device,
        backend: str,
        grow: bool,
    ) -> None:
        torch.nn.Module.__init__(self)
        self._key_shape = as_shape("key_shape", key_shape)
        key_dim = math.prod(self._key_shape)
        if key_dim > 6:
            raise ValueError(f"key_shape must have 1 to 6 elements in all, got {key_shape!r}")
        if not isinstance(key_dtype, torch.dtype):
            raise TypeError(f"key_dtype must be a torch.dtype, got {key_dtype!r}")
        self.grow = bool(grow)
        self._max_capacity = 10**9
        give_lock(self)
        device = torch.get_default_device() if device is None else device
        table, key_buffer = torch.ops.spatial_hash.hashmap_create(
            capacity, key_dim, key_dtype, torch.device(device), backend
        )
        self.key_index = KeyIndex(table, key_buffer, backend)
        self.key_index.set_room(table, len(key_buffer))

    # What subclasses define.

    def _row_tensors(self) -> list[Tensor]:
        """The tensors with a row per key."""
        return []

    def _row_tensor_names(self) -> list[str]:
        """Their names in a state dict."""
        return []

    def _set_row_tensors(self, tensors: list[Tensor], gradients: list[Tensor | None]) -> None:
        """Takes over new memory for them, and allocates none."""

    def _insert_or_refuse(
        self,
        table: Tensor,
        key_buffer: Tensor,
        keys: Tensor,
        values: list[Tensor],
        mask: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Inserts flat keys without growing. With no values, new rows are zeroed."""
        indices, inserted = torch.ops.spatial_hash.hashmap_insert(
            table, key_buffer, keys, None, None, mask
        )
        return indices, inserted

    # TorchScript has no `super()`, so an override calls the same helper.
    def _clear(self) -> None:
        self._remove_all_keys()

    # Keys.

    @torch.jit.export
    @atomic
    def find(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Returns `(indices, found)`: each key's row as int32, or -1, and whether it has one."""
        index = self.key_index
        indices, found = torch.ops.spatial_hash.hashmap_find(
            index.table, index.key_buffer, self._flat("keys", keys)
        )
        return indices, found

    @torch.jit.export
    @atomic
    def find_neighbors(self, keys: Tensor, offsets: Tensor) -> Tensor:
        """The row of `keys[n] + offsets[k]`, or -1, as int32 `[N, K]`.

        `offsets` is `[K, *key_shape]`. A sum outside the key dtype is missing: it does not wrap.
        """
        index = self.key_index
        rows: Tensor = torch.ops.spatial_hash.hashmap_find_neighbors(
            index.table, index.key_buffer, self._flat("keys", keys), self._flat("offsets", offsets)
        )
        return rows

    @torch.jit.export
    @atomic
    def clear(self) -> None:
        """Removes every key. The capacity stays, and rows are handed out from 0 again."""
        self._clear()

    # Size and capacity.

    @torch.jit.export
    @uncompiled
    def size(self) -> int:
        """The number of keys. Waits for the device."""
        index = self.key_index
        size = int(torch.ops.spatial_hash.hashmap_size(index.table, index.key_buffer))
        index.set_room(index.table, index.key_buffer.size(0) - size)
        return size

    def __len__(self) -> int:
        return self.size()

    def __bool__(self) -> bool:
        # Torch and its users test modules with `if module:`.
        return True

    @torch.jit.export
    def capacity(self) -> int:
        """The number of rows: how many keys fit without growth."""
        return self.key_index.key_buffer.size(0)

    @torch.jit.export
    @uncompiled
    def reserve(self, capacity: int) -> None:
        """Grows to `capacity` rows, if there are fewer. Every key keeps its row and values."""
        if capacity < 0:
            raise RuntimeError(f"capacity must not be negative, got {capacity}")
        if capacity > self.capacity():
            self._grow(capacity)

    # Contents.

    @torch.jit.export
    @atomic
    def active_buf_indices(self) -> Tensor:
        """The rows in use, ascending, as int32. Waits for the device."""
        index = self.key_index
        rows: Tensor = torch.ops.spatial_hash.hashmap_active_indices(index.table, index.key_buffer)
        return rows

    @torch.jit.export
    @atomic
    def active_mask(self) -> Tensor:
        """Whether each row is in use, as bool `[capacity]`. It never waits."""
        index = self.key_index
        mask: Tensor = torch.ops.spatial_hash.hashmap_active_mask(index.table, index.key_buffer)
        return mask

    @torch.jit.export
    def key_tensor(self) -> Tensor:
        """The live `[capacity, *key_shape]` buffer of keys, to read only. Growth replaces it."""
        buffer = self.key_index.key_buffer
        return buffer.view([buffer.size(0)] + self._key_shape)  # noqa: RUF005

    @property
    def device(self) -> torch.device:
        """Where the container is. Move it with `to`."""
        return self.key_index.table.device

    @property
    def is_cpu(self) -> bool:
        """Whether the container is on the CPU."""
        return self.key_index.table.is_cpu

    @property
    def is_cuda(self) -> bool:
        """Whether the container is on a CUDA device."""
        return self.key_index.table.is_cuda

    @property
    def backend(self) -> str:
        """`"flat"` or `"slab"`."""
        return self.key_index.backend

    # Copying, moving and loading.

    def clone(self: Self) -> Self:
        """An independent copy, with the same rows and capacity."""
        return copy.deepcopy(self)

    def __deepcopy__(self: Self, memo: dict[int, Any]) -> Self:
        memo[id(self)] = copied = type(self).__new__(type(self))
        with self._lock:
            state = copy.deepcopy(self.__getstate__(), memo)
        copied.__setstate__(state)
        return copied

    def __copy__(self: Self) -> Self:
        """It shares every tensor, and so the lock too."""
        copied = type(self).__new__(type(self))
        vars(copied).update(vars(self))
        return copied

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        with self._lock:
            rebuild, arguments, state, *_ = cast(Any, super().__reduce_ex__(protocol))
            return rebuild, arguments, safe_from_threads(self, state)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        del state["_lock"], state["_threads"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if postponed(self, Container, state):
            return
        super().__setstate__(state)
        give_lock(self)
        for tensor, snapshot in vars(self).pop("_snapshots", []):
            tensor.data = snapshot
        for name, tensor in zip(self._row_tensor_names(), self._row_tensors(), strict=True):
            if len(tensor) != self.capacity():
                raise RuntimeError(f"{name} must have {self.capacity()} rows, got {len(tensor)}")
            # `torch.multiprocessing` shares these with the sender, but the keys are now our own.
            if tensor.is_cpu and tensor.is_shared():
                tensor.data = tensor.data.clone()

    @atomic
    @uninterrupted
    def _apply(self: Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        index = self.key_index
        room = index.room(index.table)
        super()._apply(fn, recurse)
        index.set_room(index.table, room)
        return self

    def _save_to_state_dict(self, *arguments: Any, **keywords: Any) -> None:
        guard_checkpoints()
        super()._save_to_state_dict(*arguments, **keywords)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """Loads all parts at once, so that a fault in one leaves the others as they were."""
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, metadata, strict, missing, unexpected, errors)
        names = [prefix + name for name in self._state_names()]
        if not any(name in state_dict for name in names):
            missing.extend(names)
            return
        assign = metadata.get("assign_to_params_buffers", False)
        with self._lock, torch.inference_mode(False), torch.no_grad():
            try:
                self._load(*checked_state(self, state_dict, prefix, assign))
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                errors.append(f"cannot load {prefix[:-1] or type(self).__name__}: {error}")
                return
        # What remains for torch: parameters that a subclass added, and unexpected names.
        rest = {name: value for name, value in state_dict.items() if name not in names}
        hooks, self._load_state_dict_pre_hooks = self._load_state_dict_pre_hooks, {}
        absent: list[str] = []
        super()._load_from_state_dict(rest, prefix, metadata, strict, absent, unexpected, errors)
        self._load_state_dict_pre_hooks = hooks
        missing.extend(name for name in absent if name not in names)

    def _state_names(self) -> list[str]:
        own = ["key_index.format_version", "key_index.table", "key_index.key_buffer"]
        return own + self._row_tensor_names()

    @atomic
    @uninterrupted
    def _load(self, table: Tensor, key_buffer: Tensor, stored: list[Tensor]) -> None:
        """Takes a new, checked table and key buffer, and copies of the stored tensors."""
        index = self.key_index
        if table.shape == index.table.shape and _alike(key_buffer, index.key_buffer):
            # In place, so that captured graphs and tensors from `value_tensor` stay good.
            ours = [index.table, index.key_buffer, *self._row_tensors()]
            for target, source in zip(ours, [table, key_buffer, *stored], strict=True):
                target.copy_(source)
            index.set_room(index.table, 0)
            return
        tensors = [
            torch.empty(source.shape, dtype=target.dtype, device=table.device).copy_(source)
            for target, source in zip(self._row_tensors(), stored, strict=True)
        ]
        for tensor in self._row_tensors():
            tensor.grad = None
        self._set_row_tensors(tensors, [None] * len(tensors))
        index.replace(table, key_buffer, 0)
        index.format_version = table.new_full((), format_version())

    def __repr__(self) -> str:
        size = "" if self.device.type == "meta" else f"size={self.size()}, "
        return (
            f"{type(self).__name__}({size}capacity={self.capacity()}, {self.extra_repr()}, "
            f"device='{self.device}', backend='{self.backend}', grow={self.grow})"
        )

    def extra_repr(self) -> str:
        return f"keys={describe(self.key_tensor())}"

    # Internals.

    def _flat(self, name: str, keys: Tensor) -> Tensor:
        """Keys as the operators take them. The operators check the rest."""
        if len(self._key_shape) < 2:
            return keys
        if list(keys.shape[1:]) != self._key_shape:
            raise RuntimeError(
                f"{name} must have rows of shape {self._key_shape}, got shape {list(keys.shape)}"
            )
        return keys.flatten(1)

    def _remove_keys(self, keys: Tensor, mask: Tensor | None) -> Tensor:
        index = self.key_index
        table = index.table
        erased: Tensor = torch.ops.spatial_hash.hashmap_erase(table, index.key_buffer, keys, mask)
        if self.grow and not torch.compiler.is_compiling():
            index.spend_room(table, 0)
        return erased

    def _remove_all_keys(self) -> None:
        index = self.key_index
        torch.ops.spatial_hash.hashmap_clear(index.table, index.key_buffer)
        # A call that is being recorded has not happened.
        if not torch.compiler.is_compiling() and not (index.table.is_cuda and _may_be_capturing()):
            index.set_room(index.table, self.capacity())

    def _insert(
        self, keys: Tensor, values: list[Tensor], mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        index = self.key_index
        table = index.table
        if not self.grow:
            return self._insert_or_refuse(table, index.key_buffer, keys, values, mask)
        if not is_scripting():
            # Not `is_compiling`, which is also true while another thread compiles.
            if is_dynamo_compiling() or is_exporting():
                return self._insert_outside_graph(keys, values, mask)
            if is_tracing():
                record_growth(
                    table, index.key_buffer, self._row_tensors(), keys, mask, self._max_capacity
                )
                return self._insert_or_refuse(table, index.key_buffer, keys, values, mask)
        if table.is_cuda and _may_be_capturing():
            torch.ops.spatial_hash._hashmap_forbid_capture(index.format_version)
        # Try first and ask afterwards: most batches that might not fit do.
        result = self._insert_or_refuse(table, index.key_buffer, keys, values, mask)
        if index.spend_room(table, keys.shape[0]) >= 0:
            return result
        return self._grow_if_refused(keys, values, mask, result)

    @uncompiled
    def _insert_outside_graph(
        self, keys: Tensor, values: list[Tensor], mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if is_exporting():
            raise RuntimeError("an exported program cannot grow a container: use grow=False")
        return self._insert(keys, values, mask)

    def _grow_if_refused(
        self, keys: Tensor, values: list[Tensor], mask: Tensor | None, result: tuple[Tensor, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The one wait of an insert, which tells both the size and how far to grow."""
        index = self.key_index
        needed = int(
            torch.ops.spatial_hash._hashmap_rows_needed(
                index.table, index.key_buffer, keys, result[0], mask
            )
        )
        if needed > self.capacity():
            self._grow(max(needed, min(2 * self.capacity(), self._max_capacity)))
            result = self._insert_or_refuse(index.table, index.key_buffer, keys, values, mask)
        index.set_room(index.table, self.capacity() - needed)
        return result

    def _grow(self, capacity: int) -> None:
        if is_scripting():
            self._reallocate(capacity)
        else:
            if is_tracing():
                raise RuntimeError("torch.jit.trace cannot record reserve: call it before tracing")
            # Tensors made in inference mode could not be written after it.
            with torch.inference_mode(False):
                self._reallocate(capacity)

    @uninterrupted
    def _reallocate(self, capacity: int) -> None:
        index = self.key_index
        room = index.room(index.table) + capacity - self.capacity()
        table, key_buffer = torch.ops.spatial_hash.hashmap_reserve(
            index.table, index.key_buffer, capacity
        )
        tensors = [padded(tensor, capacity) for tensor in self._row_tensors()]
        gradients: list[Tensor | None] = []
        for tensor in self._row_tensors():
            gradients.append(padded_gradient(tensor, capacity))
        # Nothing has changed so far, and nothing below can run out of memory.
        self._set_row_tensors(tensors, gradients)
        index.replace(table, key_buffer, room)


def is_scripted_container(module: torch.nn.Module) -> bool:
    """A scripted module keeps only the name of its class."""
    parts = dict(module.named_children())
    return getattr(parts.get("key_index"), "original_name", "") == "KeyIndex"


def describe(buffer: Tensor) -> str:
    """The dtype and shape of one row, such as `int32[3]`."""
    return f"{str(buffer.dtype).removeprefix('torch.')}{list(buffer.shape[1:])}"


def _alike(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.device == second.device


def _may_be_capturing() -> bool:
    if is_scripting():
        return True
    return torch.cuda.is_current_stream_capturing()
