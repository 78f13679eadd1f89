"""``radius`` and ``radius_graph``, with the signatures and results of torch_cluster."""

import torch
from torch import Tensor

from .._arguments import checked_arguments


@checked_arguments
def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int | None = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
    ignore_same_index: bool = False,
) -> Tensor:
    """Finds, for each row of ``y``, the rows of ``x`` strictly closer than ``r``.

    Args:
        x: the points, ``[N, F]`` or ``[N]``.
        y: the queries, ``[M, F]`` or ``[M]``, in the dtype of ``x``.
        batch_x: each point's example, in any order. Floats are rounded down.
        batch_y: each query's example. With more than one example, give both.
        max_num_neighbors: each query keeps at most this many, those with the lowest indices.
            ``None`` keeps all.
        num_workers: unused. The CPU follows ``torch.get_num_threads()``.
        batch_size: the number of examples. If it is 1, the batch vectors are ignored.
        ignore_same_index: skips ``x[i]`` for query ``i``.

    Returns:
        int64 ``[2, E]``. Row 0 indexes ``y`` and row 1 indexes ``x``, in ascending order.
    """
    if x.numel() == 0 or y.numel() == 0:
        return torch.empty([2, 0], dtype=torch.int64, device=x.device)
    if x.dtype != y.dtype:
        raise TypeError(f"y must have the dtype of x, {x.dtype}, got {y.dtype}")
    if batch_size is not None and batch_size == 1:
        batch_x, batch_y = None, None
    batch_x, batch_y = _examples(batch_x), _examples(batch_y)
    # As in the original, a missing vector means example 0, and is allowed if there is no other.
    if batch_x is not None and batch_y is None:
        assert not bool(batch_x.any()), "batch_y must be given with several examples, got None"
        batch_x = None
    if batch_y is not None and batch_x is None:
        assert not bool(batch_y.any()), "batch_x must be given with several examples, got None"
        batch_y = None
    pairs: Tensor = torch.ops.spatial_hash._first_within(
        _rows(x), _rows(y), r, False, _cap(max_num_neighbors), batch_x, batch_y, ignore_same_index
    )
    return pairs


@checked_arguments
def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int | None = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """The edges between rows of ``x`` that are strictly closer than ``r``, as int64 ``[2, E]``.

    Args:
        loop: whether a point is its own neighbour. That edge counts towards the cap.
        flow: with ``"source_to_target"`` row 0 is the neighbour and row 1 the centre;
            ``"target_to_source"`` is the reverse.

    The other arguments are those of :func:`radius`.
    """
    assert flow in ["source_to_target", "target_to_source"], (
        f'flow must be "source_to_target" or "target_to_source", got "{flow}"'
    )
    if x.numel() == 0:
        return torch.empty([2, 0], dtype=torch.int64, device=x.device)
    if batch_size is not None and batch_size == 1:
        batch = None
    pairs: Tensor = torch.ops.spatial_hash._first_within(
        _rows(x), None, r, False, _cap(max_num_neighbors), _examples(batch), None, not loop
    )
    return pairs.flip(0) if flow == "source_to_target" else pairs


def _cap(max_num_neighbors: int | None) -> int:
    return 1 << 30 if max_num_neighbors is None else max_num_neighbors


def _examples(batch: Tensor | None) -> Tensor | None:
    """The original buckets a vector of any dtype between the whole numbers."""
    if batch is None:
        return None
    if batch.is_floating_point():
        return batch.floor().long()
    return batch.long() if batch.dtype == torch.bool else batch


def _rows(points: Tensor) -> Tensor:
    points = points.unsqueeze(1) if points.dim() == 1 else points
    return points if points.is_floating_point() or points.is_complex() else points.double()
