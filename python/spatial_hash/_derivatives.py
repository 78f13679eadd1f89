"""When a module must keep a tensor with its history, and not only its values."""

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual


def is_tracked(tensor: Tensor) -> bool:
    """Whether a derivative in `tensor` may be asked of what is computed from it now."""
    if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript must not compile the inner test.
        if tensor.is_floating_point() and _is_tracked_without_grad(tensor):
            return True
    return tensor.requires_grad and torch.is_grad_enabled()


def _is_tracked_without_grad(tensor: Tensor) -> bool:
    # Dynamo guards on `requires_grad` itself, and takes `is_exporting` as always true.
    if torch.compiler.is_dynamo_compiling():
        return False
    # A recorded program may later run on inputs that need a gradient, unlike its example.
    if torch.jit.is_tracing() or torch.compiler.is_exporting():
        return True
    # In forward mode and inside `vmap`, one may be there without `requires_grad`.
    return torch._C._functorch.is_batchedtensor(tensor) or unpack_dual(tensor).tangent is not None
