"""Seeing the moment at which one of torch's wrappers takes the module that it wraps."""

from collections.abc import Callable
from typing import Any

from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook


def on_wrapping(wrapper: type[Module], act: Callable[[Any, Module], None]) -> None:
    """Calls `act(parent, child)` whenever a `wrapper` is given its `module`."""

    # The compiler traces this hook too, and fails on a half-made parent that is in a variable.
    def hook(*given: Any) -> None:
        if given[1] == "module" and isinstance(given[0], wrapper) and given[2] is not None:
            act(given[0], given[2])
        del given

    register_module_module_registration_hook(hook)
