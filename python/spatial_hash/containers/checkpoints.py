"""Makes `torch.distributed.checkpoint` raise where it would lose part of a container or a grid.

It takes tensors of one name on several ranks for replicas, and saves each from any one of them. It
loads only the names that the target already has, and casts them. A module has no hook into either,
so this wraps the methods of the default planners, from which other planners inherit.
"""

import functools
import hashlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_TABLE, _KEYS, _VALUES = "key_index.table", "key_index.key_buffer", "value_buffers."
# What tells the state of a grid, and of a tree.
_SETTINGS = {"cell_width": torch.float64, "has_tree": torch.bool}
_DIGEST = "_spatial_hash_digest"


def guard_checkpoints() -> None:
    """Called for each state dict. Not at import, which the planners would make much slower."""
    if "torch.distributed.checkpoint" in sys.modules or (
        dist.is_available() and dist.is_initialized()
    ):
        _wrap_planners()


@functools.cache
def _wrap_planners() -> None:
    from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner

    for planner, name, wrapper in [
        (DefaultSavePlanner, "create_local_plan", _plan_with_digests),
        (DefaultSavePlanner, "create_global_plan", _plan_if_ranks_agree),
        (DefaultLoadPlanner, "create_local_plan", _plan_if_nothing_is_lost),
    ]:
        setattr(planner, name, functools.partialmethod(wrapper, getattr(planner, name)))


def _modules(state: Mapping[str, Any]) -> Iterator[tuple[str, str, list[str]]]:
    """Of each container and grid: its prefix, the name of its content, and of what goes with it."""
    for name in state:
        if name.endswith(_KEYS) and (prefix := name.removesuffix(_KEYS)) + _TABLE in state:
            yield prefix, name, [other for other in state if other.startswith(prefix + _VALUES)]
        elif (last := name.rpartition(".")[2]) in _SETTINGS:
            prefix = name.removesuffix(last)
            if _dtype(state[name]) == _SETTINGS[last] and prefix + "points" in state:
                others = [other for other in (name, prefix + "batch") if other in state]
                yield prefix, prefix + "points", others


def _dtype(entry: Any) -> torch.dtype | None:
    """Of a tensor, or of a checkpoint's record of one."""
    return getattr(getattr(entry, "properties", entry), "dtype", None)


def _digest(state: Mapping[str, Any], prefix: str, names: list[str]) -> bytes:
    tensors = [state[name].detach() for name in names]
    if prefix + _TABLE in state:
        # Equal containers may differ in their slots, and in their free rows.
        rows = torch.ops.spatial_hash.hashmap_active_indices(state[prefix + _TABLE], tensors[0])
        gather = torch.ops.spatial_hash._hashmap_gather
        tensors = [rows, *(gather(tensor, rows, 0) for tensor in tensors)]
    digest = hashlib.sha256(repr([state[name].shape for name in names]).encode())
    for tensor in tensors:
        if tensor.numel() > 0:
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def _plan_with_digests(planner: Any, create_plan: Callable[..., Any]) -> Any:
    plan, state = create_plan(planner), planner.state_dict
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return plan
    # A planner that caches gives an empty plan for unchanged shapes, whatever the contents.
    whole = plan if plan.usable else planner.plan
    items = {item.index.fqn: item for item in whole.items}
    for prefix, content, others in _modules(state):
        if content in items and all(type(state[name]) is Tensor for name in [content, *others]):
            # An item goes to the coordinating rank with its attributes, but into no file.
            vars(items[content])[_DIGEST] = prefix, _digest(state, prefix, [content, *others])
            plan = whole
    return plan


def _plan_if_ranks_agree(planner: Any, create_plan: Callable[..., Any], all_plans: Any) -> Any:
    digests: dict[str, bytes] = {}
    for item in (item for plan in all_plans for item in plan.items if hasattr(item, _DIGEST)):
        prefix, digest = getattr(item, _DIGEST)
        if digests.setdefault(prefix, digest) != digest:
            raise RuntimeError(
                f"the container or grid at {prefix[:-1]!r} differs between ranks, which a "
                "checkpoint would mix: save it under a name of each rank's own, or use a "
                "ShardedHashMap"
            )
    return create_plan(planner, all_plans)


def _plan_if_nothing_is_lost(planner: Any, create_plan: Callable[..., Any]) -> Any:
    state, stored = planner.state_dict, planner.metadata.state_dict_metadata
    targets = {content for _, content, _ in _modules(state)}
    for _, content, others in _modules(stored):
        for name in [content, *others] if content in targets else []:
            if name not in state:
                raise RuntimeError(
                    f"the checkpoint holds {name}, which would be dropped: it loads in place, so "
                    "first give a grid as many points and a batch, or a map as many value buffers"
                )
            if (dtype := _dtype(stored[name])) != _dtype(state[name]):
                raise RuntimeError(
                    f"the checkpoint holds {name} as {dtype}, which would be cast to "
                    f"{state[name].dtype}"
                )
    return create_plan(planner)
