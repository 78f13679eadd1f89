"""How `torch.vmap` runs the operators that derivatives are made of, as Jacobians need.

Torch's own fallback loops too, but warns each time.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _library as _library

Dims = tuple[int | None, ...]
Rule = Callable[..., tuple[Any, Any]]

_ops = torch.ops.spatial_hash


def _looped(operator: Any) -> Rule:
    def rule(info: Any, dims: Dims, *arguments: Any) -> tuple[Any, Any]:
        def call(item: int) -> Any:
            both = zip(arguments, dims, strict=True)
            return operator(
                *(it.select(dim, item) if isinstance(dim, int) else it for it, dim in both)
            )

        if info.batch_size == 0:
            return _no_results(operator, dims, arguments), 0
        results = [call(item) for item in range(info.batch_size)]
        if isinstance(results[0], Tensor):
            return torch.stack(results), 0
        return tuple(torch.stack(each) for each in zip(*results, strict=True)), 0

    return rule


def _no_results(operator: Any, dims: Dims, arguments: tuple[Any, ...]) -> Any:
    """For an empty batch, as in the Jacobian of no pairs. Meta tensors give an item's shapes."""

    def stand_in(argument: Any, dim: int | None) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        shape = [extent for axis, extent in enumerate(argument.shape) if axis != dim]
        return argument.new_empty(shape, device="meta")

    def none_of(result: Tensor) -> Tensor:
        return result.new_empty(0, *result.shape, device=arguments[0].device)

    results = operator(*map(stand_in, arguments, dims))
    return none_of(results) if isinstance(results, Tensor) else tuple(map(none_of, results))


def _as_channels(operator: Any) -> Rule:
    """A batch of values that share their index is more channels."""

    def rule(info: Any, dims: Dims, values: Tensor, *others: Any) -> tuple[Any, Any]:
        if dims[0] is None or any(dim is not None for dim in dims[1:]):
            return _looped(operator)(info, dims, values, *others)
        result = operator(values.movedim(dims[0], -1), *others)
        if isinstance(result, Tensor):
            return result, result.dim() - 1
        last = result[0].dim() - 1
        # Only the detail of an extreme has channels.
        return result, (last, last if result[1].dim() > 1 else None)

    return rule


def _gather(
    info: Any, dims: Dims, values: Tensor, index: Tensor, *options: Any
) -> tuple[Tensor, int]:
    if dims[1] is None:
        return _as_channels(_ops._gather)(info, dims, values, index, *options)
    index = index.movedim(dims[1], 0)
    if dims[0] is not None:
        values = values.movedim(dims[0], 0)
        items, rows = values.shape[:2]
        firsts = torch.arange(items, device=index.device).view(-1, *[1] * (index.dim() - 1)) * rows
        # Padding stays padding, and an entry past its item's rows lies past them all.
        index = index.where(index < 0, (index + firsts).where(index < rows, items * rows))
        values = values.flatten(0, 1)
    return _ops._gather(values, index, *options), 0


def _voxelize(operator: Any) -> Rule:
    """A batch of features that share their points is more channels."""

    def rule(info: Any, dims: Dims, *arguments: Any) -> tuple[Any, Any]:
        if dims[0] is not None or dims[2] is not None:
            return _looped(operator)(info, dims, *arguments)
        results = operator(*arguments[:5], arguments[5].movedim(dims[5], -1), *arguments[6:])
        last = results[4].dim() - 1
        return results, (*[None] * 4, last, last if results[5].dim() > 1 else None, None)

    return rule


torch.library.register_vmap(_ops._gather.default, _gather)
for _operator in (_ops._voxelize_v2, _ops._voxelize_fixed):
    torch.library.register_vmap(_operator.default, _voxelize(_operator))
for _operator in (_ops._scatter, _ops._gather_sum, _ops._gather_sum_transposed):
    torch.library.register_vmap(_operator.default, _as_channels(_operator))
for _operator in (
    _ops._scatter_backward,
    _ops._pair_dots,
    _ops._group_indices,
    _ops._edge_index,
    _ops._distances_backward,
    _ops._vectors_backward,
    _ops._cell_backward,
    _ops._cell_corners,
    _ops._cell_corners_backward,
):
    torch.library.register_vmap(_operator.default, _looped(_operator))
