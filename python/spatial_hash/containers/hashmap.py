"""`HashMap` and `HashSet`."""

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.jit import is_scripting

from .._arguments import checked_arguments, plain_number
from . import npz
from .atomic import atomic, uninterrupted
from .container import Container, Device, Shape, as_shape, describe
from .key_index import KeyIndex, Part, Registered
from .optimizers import follow_rows
from .rows import announce_resize, read_rows, resize_leaf
from .tracing import last_occurrences

Path = str | os.PathLike[str]


class ValueBuffer(Part):
    """One buffer as a module, since TorchScript can loop over modules but not over buffers."""

    rows = Registered[Tensor]("_buffers")

    def __init__(self, rows: Tensor) -> None:
        super().__init__()
        self.register_buffer("rows", rows)

    def replace(self, rows: Tensor, gradient: Tensor | None) -> None:
        if self.rows.requires_grad:
            resize_leaf(self.rows, rows, gradient)
            if not is_scripting():
                announce_resize(self, "rows")
        else:
            self.rows = rows


class ValueBuffers(torch.nn.ModuleList):
    """A list of our own, which `torch.load` can be told to trust."""


class Storable(Container):
    """A container that has Open3D's `activate` and file format."""

    @torch.jit.export
    @atomic
    def activate(self, keys: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """As `insert`, with zeros for the values of new keys."""
        return self._insert(self._flat("keys", keys), [], self._kept_mask(mask))

    @torch.jit.export
    @atomic
    def erase(self, keys: Tensor, mask: Tensor | None = None) -> Tensor:
        """Removes keys and frees their rows. True at the first occurrence of each key removed.

        Keys where the bool `[N]` `mask` is false are left out. Later inserts reuse the rows.
        """
        return self._remove_keys(self._flat("keys", keys), mask)

    @checked_arguments
    def save(self, path: Path) -> None:
        """Writes the keys and values, but not their rows, as Open3D's `.npz`.

        That suffix is added if it is missing. An existing file is replaced only by a whole one,
        which keeps its mode.
        """
        with self._lock:
            rows = self.active_buf_indices()
            tensors = [self.key_tensor(), *self._row_tensors()]
            keys, *values = (read_rows(tensor.detach(), rows, 0).cpu() for tensor in tensors)
        npz.write(path, keys, values)

    def _kept_mask(self, mask: Tensor | None) -> Tensor | None:
        """A mask to read again after a write, which may reach it if it is a value buffer."""
        if mask is not None and mask.dim() == 1:
            return _apart_from(mask.contiguous(), self._row_tensors())
        return mask

    def _fill_from_file(self, path: Path, keys: Tensor, values: list[Tensor]) -> None:
        self._insert(
            self._flat("keys", keys.to(self.device)),
            [value.to(self.device) for value in values],
            None,
        )
        if repeats := len(keys) - self.size():
            raise ValueError(f"cannot load {path}: {repeats} of its keys repeat an earlier one")


class HashSet(Storable):
    """A set of integer-vector keys, each with a row. It is a `HashMap` without values.

    >>> voxels = HashSet(1024, torch.int32, 3)
    >>> indices, inserted = voxels.insert(torch.tensor([[1, 2, 3]], dtype=torch.int32))

    Args:
        capacity: the number of rows to start with.
        key_dtype: int16, int32 or int64.
        key_shape: an int or a tuple, of 1 to 6 elements in all. Keys are `[N, *key_shape]`.
        device, backend, grow: as for `HashMap`.
    """

    def __init__(
        self,
        capacity: int,
        key_dtype: torch.dtype,
        key_shape: Shape,
        device: Device = "cpu",
        *,
        backend: str = "flat",
        grow: bool = True,
    ) -> None:
        super().__init__(capacity, key_dtype, key_shape, device, backend, grow)

    @torch.jit.export
    @atomic
    def insert(self, keys: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Adds keys. Returns each key's int32 row, and true where a new key first occurs.

        With `grow=False`, a batch whose new keys do not all fit changes nothing: they get -1. So do
        keys where the bool `[N]` `mask` is false, which are left out.
        """
        return self._insert(self._flat("keys", keys), [], mask)

    @classmethod
    @checked_arguments
    def load(
        cls, path: Path, device: Device = "cpu", backend: str = "flat", grow: bool = True
    ) -> "HashSet":
        """Reads a file from `save` or from Open3D. The capacity is the number of keys."""
        keys, _ = npz.read(path, with_values=False)
        loaded = cls(len(keys), keys.dtype, keys.shape[1:], device, backend=backend, grow=grow)
        loaded._fill_from_file(path, keys, [])
        return loaded


class HashMap(Storable):
    """A map from integer-vector keys to tensors, which moves and is saved with its model.

    Each key has a row of the value buffers, and keeps it until erased. Rows are the same on every
    run, device and backend: without erases, the k-th distinct key has row k.

    >>> colours = HashMap(1024, torch.int32, 3, torch.uint8, 4)
    >>> keys = torch.tensor([[1, 2, 3]], dtype=torch.int32)
    >>> indices, inserted = colours.insert(keys, torch.ones(1, 4, dtype=torch.uint8))
    >>> colours.lookup(keys)
    tensor([[1, 1, 1, 1]], dtype=torch.uint8)

    Args:
        capacity: the number of rows to start with.
        key_dtype: int16, int32 or int64. Every value is a valid key, and narrower keys are widened.
        key_shape: an int or a tuple, of 1 to 6 elements in all. Keys are `[N, *key_shape]`, and
            `[N]` serves where the shape is `(1,)`.
        value_dtypes: any dtype, or a list of them. Values are then one tensor, or a list.
        value_shapes: one shape, or a list to match. Values are `[N, *shape]`, or `[N]` for `(1,)`.
        device: the CPU or a CUDA device. `None` is torch's default device.
        backend: `"flat"` or `"slab"`. They give the same results.
        grow: whether to grow when new keys do not fit. Otherwise their batch is refused.
    """

    __constants__ = [*Container.__constants__, "_one_value"]  # noqa: RUF012

    value_buffers = Registered[Any]("_modules")

    def __init__(
        self,
        capacity: int,
        key_dtype: torch.dtype,
        key_shape: Shape,
        value_dtypes: torch.dtype | Sequence[torch.dtype],
        value_shapes: Shape | Sequence[Shape],
        device: Device = "cpu",
        *,
        backend: str = "flat",
        grow: bool = True,
    ) -> None:
        layouts = _value_layouts(value_dtypes, value_shapes)
        super().__init__(capacity, key_dtype, key_shape, device, backend, grow)
        self._one_value = isinstance(value_dtypes, torch.dtype)
        self.value_buffers = ValueBuffers(
            ValueBuffer(torch.zeros(self.capacity(), *shape, dtype=dtype, device=device))
            for dtype, shape in layouts
        )

    @torch.jit.export
    @atomic
    def insert(
        self, keys: Tensor, values: Tensor | list[Tensor], mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Adds the keys that are new, each with the values of its first occurrence.

        A key that is present keeps its values. Values are stored detached.

        Args:
            keys: `[N, *key_shape]`, with any strides, on the map's device.
            values: `[N, *shape]` in the buffer's dtype, or a list with one for each buffer.
            mask: bool `[N]`. A key where it is false is left out, and gets -1 and false.

        Results:
            indices: int32 `[N]`, the row of every key, new or not. With `grow=False`, a batch
                whose new keys do not all fit changes nothing, and those keys get -1.
            inserted: bool `[N]`, true at the first occurrence of each key that was added.
        """
        keys = self._flat("keys", keys)
        if mask is not None:
            mask = self._kept_mask(mask)
        if self._one_value:  # noqa: SIM102  TorchScript cannot save the two conditions joined.
            if isinstance(values, Tensor):
                # There is only one operator to call, which checks the values faster.
                return self._insert(
                    keys, [values.detach() if values.requires_grad else values], mask
                )
        return self._insert(keys, self._checked_values(keys, values), mask)

    @torch.jit.export
    @atomic
    @uninterrupted
    def assign(
        self, keys: Tensor, values: Tensor | list[Tensor], mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """As `insert`, but overwrites too, and the last occurrence of a key gives its values."""
        keys = self._flat("keys", keys)
        checked = self._checked_values(keys, values)
        mask = self._kept_mask(mask)
        indices, inserted = self._insert(keys, checked, mask)
        last = last_occurrences(indices, self.key_index.key_buffer, mask)
        for i, buffer in enumerate(self._row_tensors()):
            torch.ops.spatial_hash.hashmap_store(buffer.detach(), indices, last, checked[i])
        return indices, inserted

    @torch.jit.export
    @atomic
    @uninterrupted
    def accumulate(
        self,
        keys: Tensor,
        values: Tensor | list[Tensor],
        reduce: str = "sum",
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """As `insert`, but each key's values are reduced, with any that it has stored.

        It reduces as `scatter` does, so the result is the same on every run and device, and then
        casts to the buffer's dtype, in which an integer sum wraps. Every buffer must be real. A
        refused batch changes no value.

        Args:
            keys, values, mask: as for `insert`.
            reduce: `"sum"`, `"max"` or `"min"`, for all buffers. A NaN wins.
        """
        self._check_reduce(reduce)
        keys = self._flat("keys", keys)
        checked = self._checked_values(keys, values)
        mask = self._kept_mask(mask)
        indices, inserted = self._insert(keys, [], mask)
        for i, buffer in enumerate(self._row_tensors()):
            torch.ops.spatial_hash._hashmap_accumulate(
                buffer.detach() if buffer.requires_grad else buffer,
                indices, inserted, checked[i], reduce, mask,
            )  # fmt: skip
        return indices, inserted

    # These results have no annotation, so that TorchScript infers a tensor or a list from the map.
    @torch.jit.export
    @atomic
    def lookup(self, keys: Tensor, default: int | float = 0):  # type: ignore[no-untyped-def]
        """The values of the keys, with `default` for a missing key: a tensor or a list of them.

        Gradients reach a buffer after `value_tensor(i).requires_grad_()`.
        """
        values = self._read(self.find(keys)[0], default)
        if self._one_value:
            return values[0]
        else:
            return values

    @torch.jit.export
    @atomic
    def items(self):  # type: ignore[no-untyped-def]
        """`(keys, values)` of the rows in use, by row, as copies. Waits for the device.

        The values are as `lookup` gives them.
        """
        rows = self.active_buf_indices()
        keys, values = read_rows(self.key_tensor(), rows, 0), self._read(rows, 0)
        if self._one_value:
            return keys, values[0]
        else:
            return keys, values

    @torch.jit.export
    @atomic
    def value_tensor(self, i: int = 0) -> Tensor:
        """The live, writable `[capacity, *shape]` buffer `i`.

        Growth replaces it, unless it requires a gradient: then it grows in place.
        """
        buffers = self._row_tensors()
        if not -len(buffers) <= i < len(buffers):
            raise IndexError(
                f"i must be below the number of value buffers, {len(buffers)}, got {i}"
            )
        return buffers[i]

    @torch.jit.export
    @atomic
    def value_tensors(self) -> list[Tensor]:
        """Every value buffer, as `value_tensor` gives it."""
        return self._row_tensors()

    @classmethod
    @checked_arguments
    def load(
        cls, path: Path, device: Device = "cpu", backend: str = "flat", grow: bool = True
    ) -> "HashMap":
        """Reads a file from `save` or from Open3D. The capacity is the number of keys.

        A file with one value array gives a map that takes and returns a tensor, not a list.
        """
        keys, values = npz.read(path, with_values=True)
        dtypes, shapes = [value.dtype for value in values], [value.shape[1:] for value in values]
        layout: Any = (dtypes[0], shapes[0]) if len(values) == 1 else (dtypes, shapes)
        loaded = cls(
            len(keys), keys.dtype, keys.shape[1:], layout[0], layout[1], device,
            backend=backend, grow=grow,
        )  # fmt: skip
        loaded._fill_from_file(path, keys, values)
        return loaded

    def extra_repr(self) -> str:
        values = ", ".join(map(describe, self._row_tensors()))
        return f"{super().extra_repr()}, values={values if self._one_value else f'[{values}]'}"

    def _row_tensors(self) -> list[Tensor]:
        if not is_scripting() and self._one_value:
            return [self.value_buffers._modules["0"].rows]  # A microsecond faster than the loop.
        return [buffer.rows for buffer in self.value_buffers]

    def _row_tensor_names(self) -> list[str]:
        return [f"value_buffers.{i}.rows" for i in range(len(self.value_buffers))]

    def _set_row_tensors(self, tensors: list[Tensor], gradients: list[Tensor | None]) -> None:
        for i, buffer in enumerate(self.value_buffers):
            buffer.replace(tensors[i], gradients[i])

    def _read(self, rows: Tensor, default: int | float) -> list[Tensor]:
        buffers = self._row_tensors()
        if not is_scripting():
            _follow_if_trained(buffers)
            default = plain_number(default)
        return [read_rows(buffer, rows, default) for buffer in buffers]

    def _insert_or_refuse(
        self,
        table: Tensor,
        key_buffer: Tensor,
        keys: Tensor,
        values: list[Tensor],
        mask: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        if self._one_value:
            return self._insert_with_first_value(table, key_buffer, keys, values, mask)
        else:
            return self._insert_with_all_values(table, key_buffer, keys, values, mask)

    def _insert_with_first_value(
        self,
        table: Tensor,
        key_buffer: Tensor,
        keys: Tensor,
        values: list[Tensor],
        mask: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        first = self._row_tensors()[0]
        indices, inserted = torch.ops.spatial_hash.hashmap_insert(
            table,
            key_buffer,
            keys,
            first.detach() if first.requires_grad else first,
            values[0] if len(values) > 0 else None,
            mask,
        )
        return indices, inserted

    @uninterrupted
    def _insert_with_all_values(
        self,
        table: Tensor,
        key_buffer: Tensor,
        keys: Tensor,
        values: list[Tensor],
        mask: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        indices, inserted = self._insert_with_first_value(table, key_buffer, keys, values, mask)
        buffers = self._row_tensors()
        for i in range(1, len(buffers)):
            torch.ops.spatial_hash.hashmap_store(
                buffers[i].detach(), indices, inserted, values[i] if len(values) > 0 else None
            )
        return indices, inserted

    def _check_reduce(self, reduce: str) -> None:
        if reduce not in ["sum", "max", "min"]:
            raise ValueError(f'reduce must be "sum", "max" or "min", got "{reduce}"')
        for buffer in self._row_tensors():
            if buffer.is_complex():
                raise TypeError(f"values must be real to be reduced, got {buffer.dtype}")

    def _checked_values(self, keys: Tensor, values: Tensor | list[Tensor]) -> list[Tensor]:
        """Values that no operator of a series will reject or overwrite, with the keys then in."""
        given = [values] if isinstance(values, Tensor) else values
        buffers = self._row_tensors()
        if len(given) != len(buffers):
            raise RuntimeError(f"values must be {len(buffers)} tensors, got {len(given)}")
        if not torch.compiler.is_compiling() and keys.dim() > 0 and len(keys) > self._max_capacity:
            raise RuntimeError(f"keys must have at most {self._max_capacity} rows, got {len(keys)}")
        written = [self.key_index.key_buffer] + buffers  # noqa: RUF005
        return [
            _apart_from(_checked(keys, given[i], buffers[i], i), written)
            for i in range(len(buffers))
        ]


def _follow_if_trained(buffers: list[Tensor]) -> None:
    """Before any growth, since the first may come inside a step's closure."""
    for buffer in buffers:
        if buffer.requires_grad and not torch.compiler.is_compiling():
            follow_rows(buffer)


def _checked(keys: Tensor, values: Tensor, buffer: Tensor, i: int) -> Tensor:
    if not isinstance(values, Tensor) or values.is_sparse:
        raise RuntimeError(f"values[{i}] must be a dense tensor")
    if values.dim() == 1 and buffer.dim() == 2 and buffer.size(1) == 1:
        values = values.unsqueeze(1)
    if values.shape[1:] != buffer.shape[1:] or values.shape[:1] != keys.shape[:1]:
        shape = list(keys.shape[:1]) + list(buffer.shape[1:])
        raise RuntimeError(f"values[{i}] must have shape {shape}, got {list(values.shape)}")
    if values.dtype != buffer.dtype or values.device != buffer.device:
        raise RuntimeError(
            f"values[{i}] must be {buffer.dtype} on {buffer.device}, "
            f"got {values.dtype} on {values.device}"
        )
    return (values.detach() if values.requires_grad else values).contiguous()


def _apart_from(values: Tensor, buffers: list[Tensor]) -> Tensor:
    """`values`, or a copy if they may lie in one of the buffers. All are contiguous."""
    # A recorded program knows no addresses.
    if not is_scripting():
        if torch.compiler.is_compiling():
            # The Inductor of torch 2.16 moves a `clone` past the writes. It cannot see into this.
            every_row = torch.arange(values.shape[0], dtype=torch.int32, device=values.device)
            return read_rows(values, every_row, 0)
        if not torch.jit.is_tracing():
            return values.clone() if _overlaps(values, buffers) else values
    return values.clone()


def _overlaps(values: Tensor, buffers: list[Tensor]) -> bool:
    start = values.data_ptr()
    return any(-values.nbytes < start - buffer.data_ptr() < buffer.nbytes for buffer in buffers)


def _value_layouts(dtypes: Any, shapes: Any) -> list[tuple[torch.dtype, list[int]]]:
    if isinstance(dtypes, torch.dtype):
        return [(dtypes, as_shape("value_shapes", shapes))]
    if not isinstance(dtypes, Sequence) or not all(isinstance(d, torch.dtype) for d in dtypes):
        raise TypeError(f"value_dtypes must be a torch.dtype or a list of them, got {dtypes!r}")
    if not dtypes:
        raise ValueError("value_dtypes must not be empty: a HashSet holds keys alone")
    if not isinstance(shapes, Sequence) or len(shapes) != len(dtypes):
        raise ValueError(f"value_shapes must be a list of {len(dtypes)} shapes, got {shapes!r}")
    return [(d, as_shape("value_shapes", shape)) for d, shape in zip(dtypes, shapes, strict=True)]


# So that `torch.load(..., weights_only=True)` opens a whole container. Each checks its state.
torch.serialization.add_safe_globals([HashMap, HashSet, KeyIndex, ValueBuffer, ValueBuffers])
