"""Which rows of an embedding await the reset of their optimizer state.

The truth is a mark in each row of `erased_at`. Reading it takes a pass over all rows, so eager
erases also list their rows. The list serves while the version of `erased_at` shows no other write.
"""

import torch
from torch import Tensor

# Attributes of `erased_at`. The first is the list, with the version that it accounts for.
_LISTED = "_spatial_hash_listed"
_CAPTURED = "_spatial_hash_captured"
# More tensors than this are joined.
_MOST_PIECES = 64


def _is_captured(erased_at: Tensor) -> bool:
    """Whether a CUDA graph may write the marks, which changes no version."""
    if erased_at.is_cuda and torch.cuda.is_current_stream_capturing():
        setattr(erased_at, _CAPTURED, True)
    return hasattr(erased_at, _CAPTURED)


def list_erased(erased_at: Tensor, rows: Tensor) -> None:
    """Call it after the one write that marked `rows`, in which -1 is padding."""
    if _is_captured(erased_at) or erased_at.is_inference():
        return
    version, pieces = getattr(erased_at, _LISTED, (-2, []))
    # Past the capacity, a pass over the marks is the cheaper.
    if version + 1 == erased_at._version and sum(map(len, [rows, *pieces])) <= len(erased_at):
        pieces = [torch.cat(pieces), rows] if len(pieces) >= _MOST_PIECES else [*pieces, rows]
        setattr(erased_at, _LISTED, (version + 1, pieces))


def forget_list(erased_at: Tensor) -> None:
    """For marks that came from elsewhere, perhaps with these attributes."""
    vars(erased_at).pop(_LISTED, None)


def may_have_marks(erased_at: Tensor) -> bool:
    return _listed(erased_at) != []


def _listed(erased_at: Tensor) -> list[Tensor] | None:
    version, pieces = getattr(erased_at, _LISTED, (-2, []))
    return pieces if version == erased_at._version and not _is_captured(erased_at) else None


def reset_marked_rows(matrix: Tensor, erased_at: Tensor, value: float) -> None:
    """Writes `value` to the marked rows of a dense or sparse matrix."""
    pieces = _listed(erased_at)
    if matrix.is_sparse:
        fill_where(matrix._values(), erased_at[matrix._indices()[0]] != 0, value)
    elif pieces is None or not matrix.is_contiguous() or matrix.device != erased_at.device:
        fill_where(matrix, erased_at != 0, value)
    elif pieces:
        rows = torch.cat(pieces)
        values = matrix.new_full((len(rows), *matrix.shape[1:]), value) if value else None
        torch.ops.spatial_hash.hashmap_store(matrix, rows, rows >= 0, values)


def clear_marks(erased_at: Tensor) -> None:
    if _listed(erased_at) is None:
        erased_at.zero_()
    else:
        reset_marked_rows(erased_at, erased_at, 0)
    setattr(erased_at, _LISTED, (erased_at._version, []))


def fill_where(matrix: Tensor, mask: Tensor, value: float) -> None:
    matrix.masked_fill_(mask.view([-1] + [1] * (matrix.dim() - 1)), value)


def drop_sparse_rows(gradient: Tensor, rows: Tensor, mask: Tensor) -> None:
    """Zeroes the entries of `rows[mask]`, in memory that follows their number."""
    named = gradient._indices()[0]
    table, key_buffer = torch.ops.spatial_hash.hashmap_create(
        rows.size(0), 1, named.dtype, rows.device
    )
    torch.ops.spatial_hash.hashmap_insert(table, key_buffer, rows, None, None, mask)
    _, found = torch.ops.spatial_hash.hashmap_find(table, key_buffer, named)
    fill_where(gradient._values(), found, 0.0)
