"""Tensors with a row per key: reading them, and resizing them while they are being trained."""

from typing import Any

import torch
from torch import Tensor
from torch.jit import is_scripting

from ..indexing import take_rows
from .optimizers import follow_rows


def version_of(tensor: Tensor) -> int:
    """A number that changes with each write to the tensor, unless it is an inference tensor."""
    if is_scripting():
        return -1 if tensor.is_inference() else int(torch.ops.aten._version(tensor))
    return -1 if tensor.is_inference() else tensor._version


def read_rows(buffer: Tensor, rows: Tensor, fill: int | float) -> Tensor:
    """`buffer[rows]` for int32 `rows` of shape `[N]`, with `fill` at -1. Differentiable."""
    return take_rows(buffer, rows, fill, False)


def fill_rows(tensor: Tensor, mask: Tensor, fill: float) -> Tensor:
    """A copy with `fill` in the rows where the 1-D `mask` is true."""
    shape = [1] * tensor.dim()
    shape[0] = mask.size(0)
    return tensor.masked_fill(mask.view(shape), fill)


def padded(tensor: Tensor, count: int) -> Tensor:
    """A detached copy with `count` rows, the new ones zero."""
    shape = list(tensor.shape)
    shape[0] = count
    result = tensor.new_empty(shape)
    result[: tensor.size(0)].copy_(tensor.detach()[:count])
    result[tensor.size(0) :].zero_()
    return result


def gradient_of(leaf: Tensor) -> Tensor | None:
    gradient = leaf.grad
    # In TorchScript an absent gradient is not None, but an undefined tensor with no elements.
    if is_scripting() and gradient is not None and gradient.numel() == 0:
        return None
    return gradient


def padded_gradient(leaf: Tensor, count: int) -> Tensor | None:
    """What `resize_leaf` needs of new memory, so that running out of it changes nothing."""
    gradient = gradient_of(leaf)
    if gradient is None or gradient.is_sparse:
        return None
    return padded(gradient, count)


def resize_leaf(leaf: Tensor, data: Tensor, dense_gradient: Tensor | None) -> None:
    """Gives `leaf` new memory. It stays the same object, so optimizers still hold it."""
    if not is_scripting():
        follow_rows(leaf)
        _redirect_pending_gradients(leaf)
    with torch.no_grad():
        torch.ops.aten.set_(leaf, data)
        gradient = gradient_of(leaf)
        if gradient is not None:
            if dense_gradient is not None:
                torch.ops.aten.set_(gradient, dense_gradient)
            else:
                gradient.sparse_resize_(data.shape, gradient.sparse_dim(), gradient.dense_dim())


def announce_resize(module: torch.nn.Module, name: str) -> None:
    """Compiled code checks the shape of a module's tensor only after the attribute was set."""
    tensor = getattr(module, name)
    setattr(module, name, None)
    setattr(module, name, tensor)


def _redirect_pending_gradients(leaf: Tensor) -> None:
    """Graphs built so far end in an accumulator of the old shape, which `set_` will retire."""
    if not leaf.requires_grad:
        return

    def accumulate(gradients: tuple[Tensor | None, ...]) -> Any:
        if (gradient := gradients[0]) is not None:
            if gradient.is_sparse:
                layout = gradient.sparse_dim(), gradient.dense_dim()
                gradient = gradient.clone().sparse_resize_(leaf.shape, *layout)
            else:
                gradient = padded(gradient, len(leaf))
            leaf.grad = gradient if leaf.grad is None else _add(leaf.grad, gradient)
        return (None,)

    with torch.enable_grad():
        torch.autograd.graph.get_gradient_edge(leaf).node.register_prehook(accumulate)


def _add(first: Tensor, second: Tensor) -> Tensor:
    # Torch adds a sparse tensor to a dense one, but not the reverse.
    return second + first if first.is_sparse else first + second
