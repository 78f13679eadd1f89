"""Makes containers, grids and trees right in an `AveragedModel`, with no call from the user.

It pairs tensors row by row, and with `use_buffers` it averages keys too. A submodule has no say in
that, so a global hook gives it another `update_parameters` as it takes its copy of the model.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim.swa_utils import AveragedModel

from ._stored_points import StoredPoints
from ._wrappers import on_wrapping
from .containers.container import Container, is_scripted_container
from .containers.rows import read_rows
from .containers.sharded import ShardedHashMap


def _prepare(parent: AveragedModel, child: Module) -> None:
    if _containers(child) or _grids(child) or any(map(is_scripted_container, child.modules())):
        # Unlike a closure, this follows a copy or a pickle of the parent.
        vars(parent)["update_parameters"] = functools.partial(update_parameters, parent)


def update_parameters(averaged: AveragedModel, model: Module, *more: Any, **named: Any) -> None:
    """Gives each container the keys of its source, then lets torch average what can be."""
    if averaged.use_buffers and any(map(is_scripted_container, averaged.modules())):
        raise RuntimeError(
            "use_buffers=True would average the keys of a scripted container: give AveragedModel "
            "the module before scripting"
        )
    with torch.inference_mode(False), torch.no_grad():
        for average, source in zip(_containers(averaged), _containers(model), strict=True):
            _take_keys(average, source)
        for copy, grid in zip(_grids(averaged), _grids(model), strict=True):
            # A grid that was never built does not know its device yet.
            copy.load_state_dict(grid.state_dict(), assign=not copy._is_built)
    own = averaged.module
    vars(averaged)["module"] = _with_averaged_buffers(own)
    try:
        type(averaged).update_parameters(averaged, _with_averaged_buffers(model), *more, **named)
    finally:
        del vars(averaged)["module"]


def _containers(model: Module) -> list[Container]:
    return [module for module in model.modules() if isinstance(module, Container)] + _shards(model)


def _shards(model: Module) -> list[Container]:
    return [module.shard for module in model.modules() if isinstance(module, ShardedHashMap)]


def _grids(model: Module) -> list[StoredPoints]:
    return [module for module in model.modules() if isinstance(module, StoredPoints)]


def _is_exact(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _take_keys(average: Container, source: Container) -> None:
    """Each average so far moves to its key's row in `source`."""
    with source._lock:
        index, device = source.key_index, average.device
        table, key_buffer = (t.to(device, copy=True) for t in (index.table, index.key_buffer))
        keys = source.key_tensor()
        is_used = source.find(keys)[0] == torch.arange(len(keys), device=keys.device)
        rows = average.find(keys.to(device))[0].where(is_used.to(device), -1)
        tensors = []
        for ours, theirs in zip(average._row_tensors(), source._row_tensors(), strict=True):
            if isinstance(ours, torch.nn.Parameter):
                # A new key's vector was zero until it came.
                tensors.append(read_rows(ours, rows, 0))
            elif _is_exact(ours):
                tensors.append(theirs)
            else:
                is_new = (rows < 0).view(-1, *[1] * (ours.dim() - 1))
                tensors.append(theirs.to(device).where(is_new, read_rows(ours, rows, 0)))
        average._load(table, key_buffer, tensors)


def _with_averaged_buffers(model: Module) -> Module:
    """A stand-in whose `buffers` leaves out the integers of containers, and takes in shards."""
    exact = {id(b) for each in _containers(model) for b in each.buffers() if _is_exact(b)}

    def buffers(recurse: bool = True) -> Iterator[Tensor]:
        for module in [model, *_shards(model)]:
            yield from (buffer for buffer in module.buffers(recurse) if id(buffer) not in exact)

    if not exact:
        return model
    stand_in = object.__new__(type(model))
    vars(stand_in).update(vars(model), buffers=buffers)
    return stand_in


on_wrapping(AveragedModel, _prepare)
