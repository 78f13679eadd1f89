"""The part of a container that gives keys their rows."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.jit import is_scripting

from .pickling import postponed
from .rows import version_of

T = TypeVar("T")


def format_version() -> int:
    """Of state dicts, pickles and scripted models. A function, so that TorchScript can read it."""
    return 1


def check_format_version(version: int) -> None:
    if not 1 <= version <= format_version():
        raise RuntimeError(
            f"the stored state has format version {version}, but this spatial_hash reads "
            f"versions 1 to {format_version()}: a newer one needs an upgrade"
        )


def convert_keeping_dtype(buffer: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies the function of a `Module.to` or the like, but only its change of place."""
    with torch.no_grad():
        if buffer.is_meta:
            # `to_empty` gives memory with anything in it. A table of zeros is an empty one.
            return convert(buffer).to(buffer.dtype).contiguous().zero_()
        empty = buffer.new_empty(0)
        probe = convert(empty)
        # Only a function that works in place, such as `share_memory_`, surely keeps the content.
        return convert(buffer).contiguous() if probe is empty else buffer.to(probe.device)


class Registered(Generic[T]):
    """Declares a module's buffer or child, and reads it several times faster than `__getattr__`."""

    def __init__(self, registry: str) -> None:
        self.registry = registry

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, module: torch.nn.Module | None, owner: type | None = None) -> T:
        if module is None:
            return self  # type: ignore[return-value]
        try:
            found: T = module.__dict__[self.registry][self.name]
        except KeyError:
            raise AttributeError(self.name) from None
        return found


class Part(torch.nn.Module):
    """A module inside a container. Casts pass it by, and the container loads it."""

    # With the marker, `torch.jit.script` copies the method to the scripted module.
    @torch.jit.unused
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Part":
        for name, buffer in list(self.named_buffers(recurse=False)):
            moved = convert_keeping_dtype(buffer, fn)
            if name == "format_version" and buffer.is_meta:
                moved.fill_(format_version())
            if buffer.is_meta != moved.is_meta:
                setattr(self, name, moved.requires_grad_(buffer.requires_grad))
            elif buffer.requires_grad and moved is not buffer:
                gradient, buffer.grad = buffer.grad, None
                buffer.data = moved
                buffer.grad = None if gradient is None else gradient.to(moved.device)
            else:
                setattr(self, name, moved)
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:
        pass


class KeyIndex(Part):
    """The operators' two tensors, and what the host knows of their size.

    It is a module with no children because only such a module can check itself in
    `torch.jit.load`, through `__setstate__`.
    """

    table = Registered[Tensor]("_buffers")
    key_buffer = Registered[Tensor]("_buffers")
    format_version: Tensor

    def __init__(self, table: Tensor, key_buffer: Tensor, backend: str) -> None:
        super().__init__()
        self.backend = backend
        self.register_buffer("table", table)
        self.register_buffer("key_buffer", key_buffer)
        self.register_buffer("format_version", table.new_full((), format_version()))
        # How many more keys surely fit, and the version of the table of which that was true. Any
        # write that did not come through here, such as a scripted `load_state_dict`, voids it.
        # A list, because setting a module's attribute takes microseconds.
        self._room = [0, 0]

    def room(self, table: Tensor) -> int:
        return max(self._room[0], 0) if self._room[1] == version_of(table) else 0

    def set_room(self, table: Tensor, count: int) -> None:
        self._room[0] = count
        self._room[1] = version_of(table)

    def spend_room(self, table: Tensor, count: int) -> int:
        """After one write that added at most `count` keys. Below 0, the room is not known."""
        room, version = self._room, version_of(table)
        left = (room[0] if version == room[1] + 1 or version < 0 else 0) - count
        room[0], room[1] = left, version
        return left

    def replace(self, table: Tensor, key_buffer: Tensor, room: int) -> None:
        self.table = table
        self.key_buffer = key_buffer
        self.set_room(table, room)

    @torch.jit.export
    def __getstate__(self) -> tuple[int, Tensor, Tensor, str, bool]:
        return format_version(), self.table, self.key_buffer, self.backend, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[int, Tensor, Tensor, str, bool]) -> None:
        if not is_scripting():  # noqa: SIM102  TorchScript skips only a whole `if`.
            if postponed(self, KeyIndex, state):
                return
        version, table, key_buffer, backend, training = state
        check_format_version(version)
        table, key_buffer = torch.ops.spatial_hash._hashmap_restore(table, key_buffer, backend)
        if is_scripting():
            self.backend = backend
            self.table = table
            self.key_buffer = key_buffer
            self.format_version = table.new_full((), format_version())
            self._room = [0, 0]
        else:
            KeyIndex.__init__(self, table, key_buffer, backend)
        self.training = training

    def __deepcopy__(self, memo: dict[int, Any]) -> "KeyIndex":
        # A copy needs neither the check nor the wait of `__setstate__`.
        copy = KeyIndex(self.table.clone(), self.key_buffer.clone(), self.backend)
        copy.set_room(copy.table, self.room(self.table))
        return copy.train(self.training)
