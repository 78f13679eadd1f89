"""Decorators that make a method atomic between Python threads.

Both also do what `checked_arguments` does.
"""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._arguments import Function, for_compiler, in_place_of, name_wrong_type


def atomic(method: Function) -> Function:
    """Holds the module's lock, except in code that `torch.compile` traces."""
    return _locked(method, for_compiler(method))


def uncompiled(method: Function) -> Function:
    """As `atomic`, for a method that reads or changes host state: a compiled graph breaks at it."""

    def outside_graph(*arguments: Any, **keywords: Any) -> Any:
        # Not applied at import, because `disable` imports the whole compiler.
        return torch.compiler.disable(locked)(*arguments, **keywords)

    outside_graph.__code__ = outside_graph.__code__.replace(co_name=method.__name__)
    locked = _locked(method, outside_graph)
    return locked


def _locked(method: Function, traced: Any) -> Function:
    compiling, explain = is_dynamo_compiling, name_wrong_type

    def wrapper(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if compiling():
            return traced(self, *arguments, **keywords)
        try:
            with self._lock:
                return method(self, *arguments, **keywords)
        except Exception as error:
            explain(error, method, (self, *arguments), keywords)
            raise

    return in_place_of(method, wrapper)
