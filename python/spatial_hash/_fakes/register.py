"""Registering a fake so that it never answers for real data."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Fake = Callable[..., Any]


def register_fake(name: str, fake: Fake | None = None) -> Any:
    """As ``torch.library.register_fake``, but refuses meta tensors that come beside real ones.

    One meta argument is enough for torch to run the fake, whose results are uninitialised memory.
    """
    if fake is None:
        return functools.partial(register_fake, name)
    signature = inspect.signature(fake)

    @functools.wraps(fake)
    def checked(*arguments: Any, **options: Any) -> Any:
        tensors = {
            argument: value
            for argument, value in signature.bind(*arguments, **options).arguments.items()
            # Splits are on the CPU wherever the rest is.
            if isinstance(value, Tensor) and not argument.endswith("_splits")
        }
        meta = [argument for argument, tensor in tensors.items() if tensor.is_meta]
        if meta and (real := [argument for argument in tensors if argument not in meta]):
            raise RuntimeError(
                f"{name}: {meta[0]} must be on the device of {real[0]}, "
                f"{tensors[real[0]].device}, got meta"
            )
        return fake(*arguments, **options)

    torch.library.register_fake(name, checked)
    return fake
