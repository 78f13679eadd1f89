"""A lookup that may miss, with a sparse gradient."""

from typing import Any

import torch
from torch import Tensor


def read_with_sparse_gradient(weight: Tensor, rows: Tensor) -> Tensor:
    """`weight[rows]`, with zeros at -1. Even a zero in the gradient would make a row take a step."""
    if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips only a whole `if`.
        if torch.compiler.is_dynamo_compiling():
            vectors: Tensor = torch.ops.spatial_hash_python.sparse_read(weight, rows)
            return vectors
    found = (rows >= 0).nonzero()[:, 0]
    zeros = weight.new_zeros([rows.size(0), weight.size(1)])
    return zeros.index_copy(0, found, torch.embedding(weight, rows[found], sparse=True))


class _SparseRead(torch.autograd.Function):
    """The sparse backward of `torch.embedding` asks whether it has rows, which a graph cannot."""

    @staticmethod
    def forward(context: Any, weight: Tensor, rows: Tensor) -> Tensor:
        context.save_for_backward(rows)
        context.shape = weight.shape
        vectors: Tensor = torch.ops.spatial_hash._hashmap_gather(weight, rows, 0)
        return vectors

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (rows,) = context.saved_tensors
        found = (rows >= 0).nonzero()[:, 0]
        parts = rows[found].long()[None], gradient[found], context.shape
        return torch.sparse_coo_tensor(*parts, check_invariants=False), None


# Dynamo refuses sparse tensors, but does not look into an operator. Later stages take this apart.
torch.library.define("spatial_hash_python::sparse_read", "(Tensor weight, Tensor rows) -> Tensor")
torch.library.impl(
    "spatial_hash_python::sparse_read", "CompositeImplicitAutograd", _SparseRead.apply
)
