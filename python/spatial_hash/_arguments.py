"""What every public call does about arguments that are not of their annotated types."""

import functools
import inspect
import operator
import re
import reprlib
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

Function = TypeVar("Function", bound=Callable[..., Any])

# As a radius, a vector is the function's own to handle.
_RADIUS = float | int | Tensor
_NUMBERS = (float, int, bool, float | None, int | None, _RADIUS)
_NAMES = {
    Tensor: "a torch.Tensor",
    torch.dtype: "a torch.dtype",
    torch.device: "a torch.device",
    int: "an int",
    types.NoneType: "None",
}


class ArgumentTypeError(TypeError, RuntimeError):
    """An argument has the wrong type. Torch's operators make that a `RuntimeError`."""


def checked_arguments(function: Function) -> Function:
    """Makes a call that fails name its argument of the wrong type. Until then it checks nothing.

    Under `torch.compile` it also lets a tensor or a NumPy scalar stand for a number, as in eager
    mode. A parameter that is annotated to take a tensor is the function's own to handle.
    """
    compiling, traced, explain = is_dynamo_compiling, for_compiler(function), name_wrong_type

    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if compiling():
            return traced(*arguments, **keywords)
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            explain(error, function, arguments, keywords)
            raise

    return in_place_of(function, wrapper)


def in_place_of(function: Function, wrapper: Any) -> Function:
    """Disguises `wrapper` as `function`. It must read no global, but only its closure.

    TorchScript compiles the source of `function`, but with the globals of the wrapper.
    """
    # The compiler limits recompiles per code object, so each wrapper gets its own.
    code = wrapper.__code__.replace(co_name=function.__name__)
    disguised = types.FunctionType(code, function.__globals__, closure=wrapper.__closure__)
    return cast(Function, functools.update_wrapper(disguised, function))


def for_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as `torch.compile` should trace it. A graph cannot read a number from a tensor."""
    parameters = inspect.signature(function).parameters.values()
    numbers = [
        (i, each.name, each.annotation == _RADIUS)
        for i, each in enumerate(parameters)
        if each.annotation in _NUMBERS
    ]
    if not numbers:
        return function

    def traced(*arguments: Any, **keywords: Any) -> Any:
        for position, name, is_radius in numbers:
            value = arguments[position] if position < len(arguments) else keywords.get(name)
            if is_radius and isinstance(value, Tensor) and value.dim() == 1:
                continue
            # To the compiler, a NumPy scalar is an array.
            if isinstance(value, (Tensor, np.ndarray)):
                torch._dynamo.graph_break(f"{name} must be a Python number to be part of a graph")
                return torch.compiler.disable(function)(*arguments, **keywords)
        return function(*arguments, **keywords)

    traced.__code__ = traced.__code__.replace(co_name=function.__name__)
    return traced


def plain_number(value: Any) -> Any:
    """A NumPy scalar as Python's own, and anything else as it is."""
    return value.item() if isinstance(value, np.generic) else value


def name_wrong_type(
    error: Exception,
    function: Callable[..., Any],
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
) -> None:
    """Raises in place of `error`, which the call ended in, if an argument explains it better."""
    try:
        given = (signature := inspect.signature(function)).bind(*arguments, **keywords).arguments
    except TypeError:
        return
    is_clear = re.search(rf"\b({'|'.join(given)})(\[\d+\])? must ", str(error))
    if isinstance(error, torch.OutOfMemoryError) or (is_clear and not isinstance(error, TypeError)):
        return
    # What usually serves as a number, such as a 0-d tensor, is blamed last, and only for a schema.
    for exactly in [False, True] if "Declaration: " in str(error) else [False]:
        for name, value in given.items():
            annotation = signature.parameters[name].annotation
            if not _fits(value, annotation, exactly):
                message = f"{name} must be {_expected(annotation)}, got {_described(value)}"
                raise ArgumentTypeError(message) from None


def _fits(value: Any, annotation: Any, exactly: bool) -> bool:
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, member, exactly) for member in members)
    if origin in (list, tuple, Sequence):
        is_array = isinstance(value, np.ndarray) and value.ndim > 0
        return (is_array or isinstance(value, list | tuple)) and all(
            any(_fits(item, member, exactly) for member in members if member is not ...)
            for item in value
        )
    if annotation in (float, int, bool):
        return _is_number(value, annotation, exactly)
    kind = origin or annotation
    is_checkable = isinstance(kind, type) and kind not in (Any, inspect.Parameter.empty)
    return not is_checkable or isinstance(value, kind)


def _is_number(value: Any, kind: type, exactly: bool) -> bool:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        return not exactly and _is_number(value.item(), kind, exactly)
    if isinstance(value, Tensor):
        is_whole = not value.is_floating_point()
        return not exactly and value.numel() == 1 and (is_whole or kind is not int)
    if isinstance(value, int | np.integer):
        return kind is not int or -(2**63) <= operator.index(value) < 2**63
    if isinstance(value, float | np.floating | np.bool_ | torch.SymFloat):
        return kind is not int
    return isinstance(value, torch.SymInt) or (value is None and kind is bool and not exactly)


def _expected(annotation: Any) -> str:
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        *others, last = dict.fromkeys(map(_expected, members))
        return f"{', '.join(others)} or {last}" if others else last
    if origin in (list, tuple, Sequence):
        if typing.get_origin(members[0]):
            return "a list of lists"
        return f"a list of {getattr(members[0], '__name__', members[0])}"
    return _NAMES.get(annotation) or f"a {(origin or annotation).__name__}"


def _described(value: Any) -> str:
    kind = type(value)
    name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
    if isinstance(value, Tensor | np.ndarray):
        return f"{name} of shape {list(value.shape)} and dtype {value.dtype}"
    if isinstance(value, int) and not _is_number(value, int, exactly=True):
        return f"{reprlib.repr(value)}, which is beyond int64"
    return "None" if value is None else f"{name} {reprlib.repr(value)}"
