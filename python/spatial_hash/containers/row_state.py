"""Tells which of an optimizer's state tensors have a row per key."""

import weakref
from typing import Any

from torch import Tensor
from torch.optim import Adafactor, Optimizer

# An attribute of the leaf: every number of rows that it has had.
ROW_COUNTS = "_spatial_hash_row_counts"

# What torch's optimizers keep for each element or row.
TORCH_NAMES = {
    "acc_delta", "ax", "exp_avg", "exp_avg_sq", "exp_inf", "grad_avg", "max_exp_avg_sq",
    "momentum_buffer", "prev", "row_var", "square_avg", "step_size", "sum", "variance",
}  # fmt: skip

_learned: weakref.WeakKeyDictionary[Optimizer, dict[tuple[int, str], bool]]
_learned = weakref.WeakKeyDictionary()


def learn_from_step(optimizer: Optimizer, leaf: Tensor) -> None:
    """Right after a step, state by row has as many rows as the leaf."""
    learned = _learned.setdefault(optimizer, {})
    for name, value in optimizer.state.get(leaf, {}).items():
        if isinstance(value, Tensor) and value.dim() > 0:
            if len(value) != len(leaf):
                learned[id(leaf), name] = False
            elif not _is_ambiguous(value, leaf):
                learned.setdefault((id(leaf), name), True)


def is_by_row(optimizer: Optimizer, leaf: Tensor, name: str, value: Any) -> bool:
    """Raises if that cannot be told."""
    if not isinstance(value, Tensor) or value.dim() == 0 or name == "step":
        return False
    if name == "col_var" and isinstance(optimizer, Adafactor):
        # It is a mean over the last dimension but one, which in a matrix is the rows.
        return leaf.dim() > 2
    if name in TORCH_NAMES and _is_torchs(type(optimizer)):
        return True
    if (learned := _learned.get(optimizer, {}).get((id(leaf), name))) is not None:
        return learned
    has_torchs_name = name in TORCH_NAMES and value.dim() == leaf.dim()
    if len(value) != len(leaf) and len(value) not in getattr(leaf, ROW_COUNTS, ()):
        # It may be from a checkpoint that was taken between growth and a step.
        return has_torchs_name and any(map(_is_torchs, type(optimizer).__mro__))
    if _is_ambiguous(value, leaf) and not has_torchs_name:
        raise RuntimeError(
            f"cannot tell whether the state {name!r} of {type(optimizer).__name__}, of shape "
            f"{list(value.shape)}, has a row per key: start with a capacity above "
            f"{max([1, *leaf.shape[1:]])}"
        )
    return True


def _is_torchs(kind: type) -> bool:
    return kind is not Optimizer and kind.__module__.startswith("torch.optim.")


def _is_ambiguous(value: Tensor, leaf: Tensor) -> bool:
    """Whether a statistic of the columns is as likely to have this shape."""
    is_like_leaf = value.shape[1:] == leaf.shape[1:]
    return len(value) == 1 or (len(value) in leaf.shape[1:] and not is_like_leaf)
