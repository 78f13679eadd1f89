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
