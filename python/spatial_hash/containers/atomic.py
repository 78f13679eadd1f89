"""Decorators that keep other threads and signal handlers from seeing a method half done."""

# What `signal` wraps. Its conversions to enums would take longer than a small insert.
import _signal  # type: ignore[import-not-found]
import signal
import threading
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from .._arguments import Function, for_compiler, in_place_of, name_wrong_type
from .locks import give_lock

# Ctrl-C, and the signals whose handlers commonly raise or save a checkpoint.
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGALRM, signal.SIGUSR1)


def atomic(method: Function) -> Function:
    """Holds the module's lock, except in code that `torch.compile` traces.

    It also does what `checked_arguments` does.
    """
    return _locked(method, for_compiler(method))


def uncompiled(method: Function) -> Function:
    """As `atomic`, for a method that reads or changes host state: a compiled graph breaks at it."""

    def outside_graph(*arguments: Any, **keywords: Any) -> Any:
        # Not applied at import, because `disable` imports the whole compiler.
        return torch.compiler.disable(locked)(*arguments, **keywords)

    outside_graph.__code__ = outside_graph.__code__.replace(co_name=method.__name__)
    locked = _locked(method, outside_graph)
    return locked


def uninterrupted(method: Function) -> Function:
    """For a method that writes in several steps: Python's signal handlers run after the last."""
    compiling, run = is_dynamo_compiling, _with_signals_held

    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if compiling():
            return method(*arguments, **keywords)
        return run(method, arguments, keywords)

    return in_place_of(method, wrapper)


def _with_signals_held(method: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    # Handlers run only in the main thread. A signal mask would not do: any thread can receive.
    if threading.current_thread() is not threading.main_thread():
        return method(*arguments, **keywords)
    handlers: dict[int, Any] = {n: h for n in _SIGNALS if callable(h := _signal.getsignal(n))}
    arrived: dict[int, Any] = {}
    is_holding = True

    def hold(number: int, frame: Any) -> None:
        if is_holding:
            arrived[number] = frame
        else:
            handlers[number](number, frame)

    try:
        for number in handlers:
            _signal.signal(number, hold)
        return method(*arguments, **keywords)
    finally:
        is_holding = False
        for number, handler in handlers.items():
            _signal.signal(number, handler)
        for number, frame in arrived.items():
            handlers[number](number, frame)


def _locked(method: Function, traced: Any) -> Function:
    compiling, explain, thread = is_dynamo_compiling, name_wrong_type, threading.get_ident
    give = give_lock

    def wrapper(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if compiling():
            return traced(self, *arguments, **keywords)
        # One that was made inside a compiled graph has none yet.
        if "_lock" not in self.__dict__:
            give(self)
        try:
            with self._lock:
                self._threads.add(thread())
                return method(self, *arguments, **keywords)
        except Exception as error:
            explain(error, method, (self, *arguments), keywords)
            raise

    return in_place_of(method, wrapper)
