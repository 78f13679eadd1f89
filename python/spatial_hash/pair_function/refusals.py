"""What a traced function must not do, where the tracer itself would not notice."""

import inspect
import traceback
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

# By their modules. The tracer is below autograd, and would drop what these do.
_OF_AUTOGRAD = {
    "torch._functorch.eager_transforms": "cannot take a derivative itself: take it of the result",
    "torch.autograd.functional": "cannot take a derivative itself: take it of the result",
}


class TracingError(RuntimeError):
    """A function does what a `NeighborReduce` cannot."""


def refusal(reason: str) -> TracingError:
    ours = tuple(str(Path(file).parent) for file in (torch.__file__, __file__))
    frames = traceback.extract_stack()
    start = max(number for number, frame in enumerate(frames) if frame.name == "_run_traced")
    theirs = [frame for frame in frames[start:] if not frame.filename.startswith(ours)]
    where = [f"{it.filename}, line {it.lineno}: {it.line}" for it in theirs[-1:]]
    return TracingError("\n  ".join([f"NeighborReduce's function {reason}", *where]))


def ensure_plain_autograd() -> None:
    frame = inspect.currentframe()
    while frame is not None:
        if reason := _OF_AUTOGRAD.get(frame.f_globals.get("__name__", "")):
            raise refusal(reason)
        frame = frame.f_back
    # Both turn forward mode off. In a recent torch, the first leaves no frame to find.
    if not torch._C._is_fwd_grad_enabled():
        raise refusal("cannot use an autograd.Function, nor inference_mode")
    if not torch.is_grad_enabled():
        raise refusal("cannot use no_grad: use detach")


class NoTensorsInLists(TorchFunctionMode):
    """Torch would read their values without an operator."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.tensor, torch.as_tensor, Tensor.new_tensor):
            lists = [
                each for each in (*args, *(kwargs or {}).values()) if not isinstance(each, Tensor)
            ]
            if any(isinstance(each, Tensor) for each in tree_leaves(lists)):
                raise refusal(
                    f"cannot put tensors in {func.__name__}: "
                    "use stack, and params if it closes over them"
                )
        return func(*args, **kwargs or {})
