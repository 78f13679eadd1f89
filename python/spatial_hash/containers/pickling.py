"""What a module must do when its tensors travel apart from its pickle."""

import copy
import functools
import inspect
import threading
import weakref
from multiprocessing.context import get_spawning_popen
from typing import TYPE_CHECKING, Any

import torch

from .locks import new_lock

if TYPE_CHECKING:
    from .container import Container

_finishing = new_lock()


def safe_from_threads(container: "Container", state: dict[str, Any]) -> dict[str, Any]:
    """`state`, copied if another thread could write to it before the pickler has read it all."""
    # An optimizer in the same pickle must find its own tensors, so these go beside their copies.
    trained = [
        tensor
        for tensor in container._row_tensors()
        if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter)
    ]
    # That doubles a file, which a large one is spared until a second thread has used the container.
    may_write = threading.active_count() > 1 and sum(each.nbytes for each in trained) < 1 << 24
    if not may_write and container._threads <= {threading.get_ident()}:
        return state
    memo: dict[int, Any] = {id(tensor): tensor for tensor in trained}
    for registry in ("_modules", "_buffers"):
        own = state[registry].keys() & {"key_index", "value_buffers", "erased_at"}
        state[registry] = copy.copy(state[registry])
        state[registry].update({name: copy.deepcopy(state[registry][name], memo) for name in own})
    state["_snapshots"] = [(tensor, tensor.detach().clone()) for tensor in trained]
    keep_for_spawned_process(state)
    return state


def keep_for_spawned_process(state: Any) -> None:
    """A process that is being spawned inherits each tensor's file, which closes with the tensor."""
    if (process := get_spawning_popen()) is not None:
        weakref.finalize(process, id, state)


def postponed(module: torch.nn.Module, kind: type, state: Any) -> bool:
    """Whether `kind.__setstate__` must return at once, to be run at the module's first use.

    `torch.load` fills the tensors of its legacy format only after it has unpickled everything.
    """
    if not _is_in_legacy_load():
        return False
    original: type = type(module)
    vars(module)["_postponed"] = original, kind, state
    object.__setattr__(module, "__class__", _unfinished(original))
    return True


def _is_in_legacy_load() -> bool:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "_legacy_load" and frame.f_globals is vars(torch.serialization):
            return True
        frame = frame.f_back
    return False


@functools.cache
def _unfinished(original: type) -> type:
    """A subclass that turns into `original` when touched, so that other modules pay nothing."""

    def read(module: Any, name: str) -> Any:
        if name == "__class__":
            return original
        _finish(module)
        return getattr(module, name)

    return type(original.__name__, (original,), {"__getattribute__": read})


def _finish(module: Any) -> None:
    with _finishing, torch.inference_mode(False):
        attributes = object.__getattribute__(module, "__dict__")
        if "_postponed" not in attributes:
            return
        original, kind, state = attributes["_postponed"]
        if _is_in_legacy_load():
            raise RuntimeError(
                f"a {original.__name__} cannot be used until torch.load has read all of a file "
                "that was saved with _use_new_zipfile_serialization=False"
            )
        # Apart, so that a damaged state raises at every use.
        finished = object.__new__(original)
        kind.__setstate__(finished, state)
        attributes.update(vars(finished))
        object.__setattr__(module, "__class__", original)
        del attributes["_postponed"]
