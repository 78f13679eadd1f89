"""Decorators that make a container's method atomic between Python threads.

TorchScript compiles the undecorated source, but looks its global names up in this module. So a
decorated method that is scripted may use only `self`, `torch` and `Tensor`.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor as Tensor
from torch.compiler import is_dynamo_compiling

Method = TypeVar("Method", bound=Callable[..., Any])


def atomic(method: Method) -> Method:
    """Holds the container's lock, except in code that `torch.compile` traces."""

    def locked(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling():
            return method(self, *arguments, **keywords)
        with self._lock:
            return method(self, *arguments, **keywords)

    return _in_place_of(method, locked)


def uncompiled(method: Method) -> Method:
    """As `atomic`, for a method that reads or changes host state: a compiled graph breaks at it."""

    def locked(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling():
            # Not applied at import, because `disable` imports the whole compiler.
            return torch.compiler.disable(locked)(self, *arguments, **keywords)
        with self._lock:
            return method(self, *arguments, **keywords)

    return _in_place_of(method, locked)


def _in_place_of(method: Method, wrapper: Any) -> Method:
    # The compiler limits recompiles per code object, so each method gets its own.
    wrapper.__code__ = wrapper.__code__.replace(co_name=method.__name__)
    return cast(Method, functools.update_wrapper(wrapper, method))
