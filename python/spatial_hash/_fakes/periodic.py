import torch
from torch import Tensor

from .register import register_fake


@register_fake("spatial_hash::_neighbor_list")
@register_fake("spatial_hash::_neighbor_list_v2")
def _neighbor_list(
    positions: Tensor,
    cutoff: float,
    cell: Tensor | None,
    pbc: list[int],
    pbc_tensor: Tensor | None,
    batch: Tensor | None,
    half: bool,
    max_pairs: int | None,
    *options: object,
) -> tuple[Tensor, ...]:
    pairs = torch.library.get_ctx().new_dynamic_size() if max_pairs is None else max_pairs
    real = torch.float64 if positions.dtype == torch.float64 else torch.float32
    return (
        positions.new_empty(pairs, dtype=torch.int64),
        positions.new_empty(pairs, dtype=torch.int64),
        positions.new_empty(pairs, positions.shape[1], dtype=torch.int32),
        positions.new_empty(pairs, positions.shape[1], dtype=real),
        positions.new_empty((), dtype=torch.int64),
    )


@register_fake("spatial_hash::_neighbor_matrix")
def _neighbor_matrix(
    positions: Tensor,
    cutoff: float,
    k: int,
    cell: Tensor | None,
    pbc: list[int],
    pbc_tensor: Tensor | None,
    batch: Tensor | None,
    queries: Tensor | None,
    query_batch: Tensor | None,
) -> tuple[Tensor, ...]:
    rows, dims = (positions if queries is None else queries).shape[0], positions.shape[1]
    real = torch.float64 if positions.dtype == torch.float64 else torch.float32
    return (
        positions.new_empty(rows, k, dtype=torch.int32),
        positions.new_empty(rows, k, dims, dtype=torch.int32),
        positions.new_empty(rows, k, dims, dtype=real),
        positions.new_empty(rows, dtype=torch.int32),
        positions.new_empty(rows, dtype=torch.bool),
    )
