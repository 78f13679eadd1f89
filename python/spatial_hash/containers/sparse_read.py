"""A lookup that may miss, with a sparse gradient."""

from typing import Any

import torch
from torch import Tensor


def read_with_sparse_gradient(weight: Tensor, rows: Tensor) -> Tensor:
    """`weight[rows]`, with zeros at -1. Even a zero in the gradient would make a row step."""
    found = (rows >= 0).nonzero()[:, 0]
    zeros = weight.new_zeros([rows.size(0), weight.size(1)])
    return zeros.index_copy(0, found, _embedding(weight, rows[found]))


def _embedding(weight: Tensor, rows: Tensor) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102  TorchScript skips only a whole `if`.
        if torch.compiler.is_dynamo_compiling():
            vectors: Tensor = torch.ops.spatial_hash_python.sparse_embedding(weight, rows)
            return vectors
    return torch.embedding(weight, rows, sparse=True)


class _SparseEmbedding(torch.autograd.Function):
    """Torch's own backward asks whether there are any rows, which a whole graph cannot."""

    @staticmethod
    def forward(context: Any, weight: Tensor, rows: Tensor) -> Tensor:
        context.save_for_backward(rows)
        context.shape = weight.shape
        return weight.index_select(0, rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (rows,) = context.saved_tensors
        parts = rows.long()[None], gradient, context.shape
        return torch.sparse_coo_tensor(*parts, check_invariants=False), None


# Dynamo refuses sparse tensors, but does not look into an operator. Later stages take this apart.
_NAME = "spatial_hash_python::sparse_embedding"
torch.library.define(_NAME, "(Tensor weight, Tensor rows) -> Tensor")
torch.library.impl(_NAME, "CompositeImplicitAutograd", _SparseEmbedding.apply)
