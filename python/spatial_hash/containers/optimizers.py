"""Keeps every optimizer's state in step with tensors whose rows are added and erased.

A module does not know its optimizer, so this is a pair of global step hooks. They are installed
at first need, and pass over tensors that `follow_rows` has not marked.
"""

import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .erased_rows import clear_marks, forget_list, may_have_marks, reset_marked_rows
from .row_state import ROW_COUNTS, is_by_row, learn_from_step

# An attribute of the tensor, because a scripted module keeps nothing else of its original.
_ERASED = "_spatial_hash_erased"

# State that does not start at zero, and the option that it starts from: Adagrad's and Rprop's.
_INITIAL_OPTION = {"sum": "initial_accumulator_value", "step_size": "lr"}


def follow_rows(leaf: Tensor, erased: Tensor | None = None) -> None:
    """From now on, each step first resizes the state of `leaf` to its number of rows.

    It also resets the rows where `erased` is not zero, and afterwards zeroes `erased`.
    """
    _install_hooks()
    setattr(leaf, ROW_COUNTS, sorted({*getattr(leaf, ROW_COUNTS, ()), len(leaf)}))
    if erased is not None or not hasattr(leaf, _ERASED):
        setattr(leaf, _ERASED, erased)
    if erased is not None:
        forget_list(erased)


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
    return erased if erased is not None and may_have_marks(erased) else None


def _before_step(
    optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if not any(True for _ in _followed(optimizer)):
        return None
    _update_state(optimizer)
    if isinstance(optimizer, LBFGS) and _has_erased_rows(optimizer):
        _restart(optimizer)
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
        learn_from_step(optimizer, leaf)
        if (erased := _unsettled(leaf)) is not None:
            clear_marks(erased)


def _update_state(optimizer: Optimizer) -> None:
    if isinstance(optimizer, LBFGS):
        _restart_if_resized(optimizer)
        return
    for leaf, group in _followed(optimizer):
        erased = _unsettled(leaf)
        state = optimizer.state.get(leaf, {})
        for name, value in state.items():
            is_current = isinstance(value, Tensor) and value.shape[:1] == leaf.shape[:1]
            if (is_current and erased is None) or not is_by_row(optimizer, leaf, name, value):
                continue
            initial = group.get(_INITIAL_OPTION.get(name, ""), 0)
            # Optimizers treat the two parts of a complex number as two real ones.
            initial = initial * (1 + 1j) if value.is_complex() else initial
            if len(value) != len(leaf):
                state[name] = value = _resized(value, len(leaf), initial)
            if erased is not None:
                reset_marked_rows(value, erased, initial)


# LBFGS keeps one history of all its parameters, flattened, so it has no state by row.


def _has_erased_rows(optimizer: Optimizer) -> bool:
    marks = (_unsettled(leaf) for leaf, _ in _followed(optimizer))
    return any(erased is not None and bool(erased.any()) for erased in marks)


def _restart_if_resized(optimizer: LBFGS) -> None:
    leaves = optimizer.param_groups[0]["params"]
    gradient = optimizer.state[leaves[0]].get("prev_flat_grad")
    length = sum(leaf.numel() * (2 if leaf.is_complex() else 1) for leaf in leaves)
    if gradient is not None and len(gradient) != length:
        _restart(optimizer)


def _restart(optimizer: LBFGS) -> None:
    """Its next iteration is then a first one, which drops the history."""
    state = optimizer.state[optimizer.param_groups[0]["params"][0]]
    state.update(n_iter=0, prev_flat_grad=None)
    optimizer._numel_cache = None


def _resized(state: Tensor, count: int, initial: complex) -> Tensor:
    kept = min(len(state), count)
    shape = (count, *state.shape[1:])
    if state.is_sparse:
        layout = state.sparse_dim(), state.dense_dim()
        return state.narrow_copy(0, 0, kept).sparse_resize_(shape, *layout)
    result = state.new_empty(shape).fill_(initial)
    result[:kept] = state[:kept]
    return result
