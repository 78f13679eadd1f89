"""The pairs of any search, as graph libraries take them."""

from typing import Any

import torch
from torch import Tensor


def edge_index(
    neighbors: tuple[Tensor, Tensor, Tensor]
    | tuple[Tensor, Tensor, Tensor, Tensor]
    | tuple[Tensor, Tensor, Tensor, Tensor, Tensor],
) -> Tensor:
    """The pairs that a search found, in their order and without padding, as int64 ``[2, E]``.

    Row 0 is the neighbour and row 1 the query, as PyTorch Geometric expects.

    Args:
        neighbors: the result of any search, of :func:`neighbor_list` or :func:`neighbor_matrix`,
            or of an Open3D drop-in. A neighbour list gives ``[j, i]``. On CUDA the call waits for
            the device, once, unless the result has row splits.
    """
    # TorchScript tells the members of a union apart only by their types.
    if torch.jit.is_scripting():
        if torch.jit.isinstance(neighbors, tuple[Tensor, Tensor, Tensor]):
            return _edges(neighbors[0], neighbors[1], 3)
        if torch.jit.isinstance(neighbors, tuple[Tensor, Tensor, Tensor, Tensor]):
            return _edges(neighbors[0], neighbors[1], 4)
        return _edges(neighbors[0], neighbors[1], 5)
    return _edges(*_leading_fields(neighbors))


def _leading_fields(neighbors: Any) -> tuple[Tensor, Tensor, int]:
    """The first two, and the number of all. Any object with the names of `Neighbors` serves."""
    fields = neighbors
    if not isinstance(neighbors, (tuple, list)):
        fields = getattr(neighbors, "index", None), getattr(neighbors, "row_splits", None), None
    if not 3 <= len(fields) <= 5 or not all(isinstance(field, Tensor) for field in fields[:2]):
        raise TypeError(f"neighbors must be the result of a search, got {type(neighbors).__name__}")
    return fields[0], fields[1], len(fields)


def _edges(first: Tensor, second: Tensor, fields: int) -> Tensor:
    if first.is_floating_point():
        raise TypeError(f"neighbors must begin with an index, got {first.dtype}")
    if fields == 5 and first.dim() > second.dim():
        raise TypeError("neighbors must be the result of a search, got voxels")
    if first.dim() != 1:
        edges: Tensor = torch.ops.spatial_hash._edge_index_padded(first, None)
    elif fields == 3:
        edges = torch.ops.spatial_hash._edge_index(first, second)
    else:
        edges = torch.ops.spatial_hash._edge_index_padded(second, first)
    return edges
