"""Keeps every optimizer's state in step with tensors whose rows are added and erased.

A module does not know its optimizer, so this is a pair of global step hooks. They are installed
at first need, and pass over tensors that `follow_rows` has not marked.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

# Marks are attributes of the tensor, because a scripted module keeps nothing else of its original.
_ERASED = "_spatial_hash_erased"
_SETTLED = "_spatial_hash_settled"

# State that does not start at zero, and the option that it starts from: Adagrad's and Rprop's.
_INITIAL_OPTION = {"sum": "initial_accumulator_value", "step_size": "lr"}
# Adafactor's state for the columns has one row, whatever the capacity.
_NOT_BY_ROW = {"col_var", "step"}


def follow_rows(leaf: Tensor, erased: Tensor | None = None) -> None:
    """From now on, each step first resizes the state of `leaf` to its number of rows.

    It also resets the rows where `erased` is not zero, and afterwards zeroes `erased`.
    """
    _install_hooks()
    if erased is not None or not hasattr(leaf, _ERASED):
        setattr(leaf, _ERASED, erased)
        setattr(leaf, _SETTLED, -1)


@functools.cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _followed(optimizer: Optimizer) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    for group in optimizer.param_groups:
        yield from ((leaf, group) for leaf in group["params"] if hasattr(leaf, _ERASED))


def _unsettled(leaf: Tensor) -> Tensor | None:
    """The erased rows, if there may be any. Most steps thus cost nothing per row."""
    erased: Tensor | None = getattr(leaf, _ERASED)
    if erased is None:
        return None
    replayed = erased.is_cuda and torch.cuda.is_current_stream_capturing()
    return erased if replayed or erased._version != getattr(leaf, _SETTLED) else None


def _before_step(
    optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if not any(True for _ in _followed(optimizer)):
        return None
    _update_state(optimizer)
    closure = arguments[1] if len(arguments) > 1 else keywords.get("closure")
    if not callable(closure):
        return None

    # A closure runs the model inside the step, and may grow it there.
    def closure_then_update(*closure_arguments: Any, **closure_keywords: Any) -> Any:
        loss = closure(*closure_arguments, **closure_keywords)
        _update_state(optimizer)
        return loss

    if len(arguments) > 1:
        return (arguments[0], closure_then_update, *arguments[2:]), keywords
    return arguments, {**keywords, "closure": closure_then_update}


def _after_step(optimizer: Optimizer, *_: Any) -> None:
    for leaf, _group in _followed(optimizer):
        if (erased := _unsettled(leaf)) is not None:
            setattr(leaf, _SETTLED, erased.zero_()._version)


def _update_state(optimizer: Optimizer) -> None:
    for leaf, group in _followed(optimizer):
        erased = _unsettled(leaf)
        state = optimizer.state.get(leaf, {})
        for name, value in state.items():
            if not isinstance(value, Tensor) or value.dim() != leaf.dim() or name in _NOT_BY_ROW:
                continue
            initial = group.get(_INITIAL_OPTION.get(name, ""), 0)
            if len(value) != len(leaf):
                state[name] = value = _resized(value, len(leaf), initial)
            if erased is not None:
                reset_rows(value, erased != 0, initial)


def _resized(state: Tensor, count: int, initial: float) -> Tensor:
    kept = min(len(state), count)
    shape = (count, *state.shape[1:])
    if state.is_sparse:
        layout = state.sparse_dim(), state.dense_dim()
        return state.narrow_copy(0, 0, kept).sparse_resize_(shape, *layout)
    result = state.new_empty(shape).fill_(initial)
    result[:kept] = state[:kept]
    return result


def reset_rows(matrix: Tensor, mask: Tensor, value: float) -> None:
    """Writes `value` to the rows of a dense or sparse matrix where `mask` is true."""
    if matrix.is_sparse:
        mask, matrix = mask[matrix._indices()[0]], matrix._values()
    matrix.masked_fill_(mask[:, None], value)
