"""The searches, sampling and voxels of torch_cluster, with its signatures and results."""

import torch
from torch import Tensor

from .._arguments import checked_arguments
from ._wide import farthest_rows, nearest_rows, slots_for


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
    batch_x, batch_y = _both_examples(batch_x, batch_y, batch_size)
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


@checked_arguments
def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Finds, for each row of ``y``, the ``k`` nearest rows of ``x``, or all of a smaller example.

    Args:
        k: from 0 to 65,536.
        cosine: ranks by 1 minus the cosine. A row of zeros is then in no pair.

    The other arguments are those of :func:`radius`.

    Returns:
        int64 ``[2, E]``. Row 0 indexes ``y`` and never decreases. Row 1 indexes ``x``, by distance
        and then index.
    """
    if x.numel() == 0 or y.numel() == 0 or k == 0:
        return torch.empty([2, 0], dtype=torch.int64, device=x.device)
    _check_alike(x, y)
    batch_x, batch_y = _both_examples(batch_x, batch_y, batch_size)
    points, queries = _ranked("x", x, batch_x, cosine), _ranked("y", y, batch_y, cosine)
    index, _ = nearest_rows(points, queries, slots_for(k, points), batch_x, batch_y)
    edges: Tensor = torch.ops.spatial_hash._edge_index_padded(index, None)
    return edges.flip(0)


@checked_arguments
def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """The edges from each row of ``x`` to its ``k`` nearest others, as int64 ``[2, E]``.

    With ``loop`` a row competes for its own ``k``. The other arguments are those of :func:`knn` and
    :func:`radius_graph`.
    """
    assert flow in ["source_to_target", "target_to_source"], (
        f'flow must be "source_to_target" or "target_to_source", got "{flow}"'
    )
    if x.numel() == 0 or k == 0:
        return torch.empty([2, 0], dtype=torch.int64, device=x.device)
    batch = None if batch_size is not None and batch_size == 1 else _examples(batch)
    points = _ranked("x", x, batch, cosine)
    if loop:
        index, _ = nearest_rows(points, points, slots_for(k, points), batch, batch)
    else:
        index, _ = nearest_rows(points, None, slots_for(k, points), batch)
    edges: Tensor = torch.ops.spatial_hash._edge_index_padded(index, None)
    return edges if flow == "source_to_target" else edges.flip(0)


@checked_arguments
def nearest(
    x: Tensor, y: Tensor, batch_x: Tensor | None = None, batch_y: Tensor | None = None
) -> Tensor:
    """For each row of ``x``, the nearest row of ``y``, or -1 if it has none. int64 ``[len(x)]``.

    The batch vectors must be sorted and hold the same examples. A missing one is all zeros.
    """
    batch_x, batch_y = _examples(batch_x), _examples(batch_y)
    if batch_x is None and batch_y is None:
        return _nearest(x, y, None, None)
    of_x = x.new_zeros([x.shape[0]], dtype=torch.int64) if batch_x is None else batch_x.long()
    of_y = y.new_zeros([y.shape[0]], dtype=torch.int64) if batch_y is None else batch_y.long()
    index = _nearest(x, y, of_x, of_y)
    if not torch.compiler.is_compiling():
        in_x, in_y = _sorted_examples("batch_x", of_x), _sorted_examples("batch_y", of_y)
        if not torch.equal(in_x, in_y):
            raise ValueError("batch_x must hold the same examples as batch_y, got other ones")
    return index


@checked_arguments
def fps(
    src: Tensor,
    batch: Tensor | None = None,
    ratio: Tensor | float | int | None = None,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Tensor | list[int] | None = None,
) -> Tensor:
    """Farthest point sampling of each example, as in :func:`spatial_hash.farthest_points`.

    Args:
        src: ``[N, ...]``. Further dimensions are flattened.
        batch: each row's example, in any order.
        ratio: above 0 and at most 1, by default 0.5; or a tensor of one, or of one for each
            example. An example of ``n`` rows gives ``ceil(n * ratio)``, computed in float32.
        random_start: starts at a random finite row, which ``torch.manual_seed`` repeats, and
            otherwise at the first.
        batch_size: the number of examples. If it is 1, ``batch`` is ignored.
        ptr: ``[B + 1]``, where each example starts. It overrides ``batch``.

    Returns:
        int64 ``[S]``: example after example, each in the order picked.
    """
    points, ratios = _flattened("src", src), _ratios(ratio, src)
    rows, splits = points.shape[0], _splits(ptr, src)
    if splits is not None:
        _check_ratio_count(ratios, splits.shape[0] - 1)
        # Rows before the first example and after the last form two more, with no samples.
        batch = torch.bucketize(torch.arange(rows, device=src.device), splits, right=True)
        counts = torch.nn.functional.pad(_shares(splits.diff(), ratios), [1, 1])
    elif batch is None or (batch_size is not None and batch_size == 1):
        _check_ratio_count(ratios, 1)
        batch, counts = None, _shares(torch.full([1], rows, device=src.device), ratios)
    else:
        _check_batch("batch", src, batch)
        ids = batch.floor().long() if batch.is_floating_point() else batch.long()
        examples, inverse, sizes = torch.unique(ids, return_inverse=True, return_counts=True)
        if ratios.shape[0] != 1:
            if not torch.compiler.is_compiling() and rows > 0:
                if int(examples[0]) < 0:
                    raise ValueError("batch must not be negative with a ratio for each example")
                highest = int(examples[-1])
                _check_ratio_count(
                    ratios, max(highest + 1, 0 if batch_size is None else batch_size)
                )
            ratios = ratios.index_select(0, examples)
        batch, counts = inverse, _shares(sizes, ratios)
    samples = farthest_rows(points, batch, counts, rows, random_start)
    return samples[samples >= 0].long()


@checked_arguments
def grid_cluster(
    pos: Tensor, size: Tensor, start: Tensor | None = None, end: Tensor | None = None
) -> Tensor:
    """The id of each row's cell in a regular grid, with the first axis counted fastest.

    Args:
        pos: ``[N, ...]``. Further dimensions are flattened, to ``D`` columns.
        size: ``[D]``, a cell's positive widths.
        start: ``[D]``, where the grid begins. By default the least of the finite rows.
        end: ``[D]``, by default their greatest. Rows beyond the two are not clamped.

    Returns:
        int64 ``[N]``, with gaps where cells are empty, and -1 for a row that is not finite.
    """
    points = _flattened("pos", pos).detach()
    points = points if points.dtype == torch.float64 else points.float()
    widths = _per_column("size", size, points)
    if size.is_cpu and not torch.compiler.is_compiling() and not bool((widths > 0).all()):
        raise ValueError(f"size must be positive, got {size}")
    if points.shape[0] == 0:
        return torch.empty([0], dtype=torch.int64, device=pos.device)
    is_finite = points.isfinite().all(1, keepdim=True)
    if start is None:
        low = points.where(is_finite, float("inf")).amin(0)
    else:
        low = _per_column("start", start, points)
    if end is None:
        high = points.where(is_finite, float("-inf")).amax(0)
    else:
        high = _per_column("end", end, points)
    cells = ((high - low) / widths).long() + 1
    strides = torch.cat([cells.new_ones([1]), cells[:-1].cumprod(0)])
    return (((points - low) / widths).long() * strides).sum(1).where(is_finite.squeeze(1), -1)


def _nearest(x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None) -> Tensor:
    _check_alike(x, y)
    queries, points = _ranked("x", x, batch_x, False), _ranked("y", y, batch_y, False)
    return nearest_rows(points, queries, 1, batch_y, batch_x)[0].squeeze(1).long()


def _sorted_examples(name: str, batch: Tensor) -> Tensor:
    if bool((batch.diff() < 0).any()):
        raise ValueError(f"{name} must be sorted, got one that falls")
    examples: Tensor = torch.unique_consecutive(batch)
    return examples


def _check_alike(x: Tensor, y: Tensor) -> None:
    if x.dtype != y.dtype:
        raise TypeError(f"y must have the dtype of x, {x.dtype}, got {y.dtype}")
    if x.device != y.device:
        raise ValueError(f"y must be on the device of x, {x.device}, got {y.device}")
    if x.dim() > 0 and y.dim() > 0 and _rows(x).shape[-1] != _rows(y).shape[-1]:
        raise ValueError(f"y must have the width of x, {x.shape}, got {y.shape}")


def _check_batch(name: str, points: Tensor, batch: Tensor) -> None:
    if batch.dim() != 1 or batch.shape[0] != points.shape[0]:
        raise ValueError(f"{name} must have shape [{points.shape[0]}], got {batch.shape}")


def _flattened(name: str, points: Tensor) -> Tensor:
    if points.dim() == 0:
        raise ValueError(f"{name} must have shape [N, ...], got a number")
    return _rows(points.flatten(1) if points.dim() > 2 else points)


def _ranked(name: str, points: Tensor, batch: Tensor | None, cosine: bool) -> Tensor:
    """Rows whose distances rank the pairs."""
    if points.dim() not in [1, 2]:
        raise ValueError(f"{name} must have shape [N, F] or [N], got {points.shape}")
    if batch is not None:
        _check_batch(f"batch_{name}", points, batch)
    rows = _rows(points).detach()
    if not cosine:
        return rows
    # Scaled first, so that no square overflows. Our own sum is the same on both devices.
    scaled = rows.double() / rows.abs().amax(1, keepdim=True)
    units = scaled / nearest_rows(scaled.new_zeros([1, rows.shape[1]]), scaled, 1)[1].sqrt()
    return units if rows.dtype == torch.float64 else units.float()


def _ratios(ratio: Tensor | float | int | None, src: Tensor) -> Tensor:
    """As a float32 vector."""
    # TorchScript takes the members of a union one at a time, and in this order.
    if ratio is None:
        share = 0.5
    elif isinstance(ratio, int):
        share = float(ratio)
    elif isinstance(ratio, Tensor):
        if not torch.compiler.is_compiling() and not bool(((ratio > 0) & (ratio <= 1)).all()):
            raise ValueError(f"ratio must be above 0 and at most 1, got {ratio}")
        return ratio.detach().flatten().to(src.device, torch.float32)
    else:
        share = ratio
    if not 0 < share <= 1:
        raise ValueError(f"ratio must be above 0 and at most 1, got {share}")
    return torch.full([1], share, dtype=torch.float32, device=src.device)


def _check_ratio_count(ratios: Tensor, examples: int) -> None:
    if ratios.shape[0] != 1 and ratios.shape[0] != examples:
        raise ValueError(f"ratio must have 1 or {examples} values, got {ratios.shape[0]}")


def _shares(sizes: Tensor, ratios: Tensor) -> Tensor:
    return (sizes.float() * ratios).ceil().long().minimum(sizes)


def _splits(ptr: Tensor | list[int] | None, src: Tensor) -> Tensor | None:
    if ptr is None:
        return None
    splits = ptr if isinstance(ptr, Tensor) else torch.tensor(ptr)
    if splits.dim() != 1 or splits.shape[0] == 0 or splits.is_floating_point():
        raise ValueError(f"ptr must be B + 1 integers, got {splits}")
    if not torch.compiler.is_compiling():
        is_within = (splits >= 0) & (splits <= src.shape[0])
        if not bool(is_within.all() & (splits.diff() >= 0).all()):
            raise ValueError(f"ptr must rise within 0 to {src.shape[0]}, got {splits}")
    return splits.to(src.device, torch.int64).contiguous()


def _per_column(name: str, values: Tensor, points: Tensor) -> Tensor:
    if values.numel() != points.shape[1]:
        raise ValueError(f"{name} must have shape [{points.shape[1]}], got {values.shape}")
    return values.detach().flatten().to(points.device, points.dtype)


def _both_examples(
    batch_x: Tensor | None, batch_y: Tensor | None, batch_size: int | None
) -> tuple[Tensor | None, Tensor | None]:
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
    return batch_x, batch_y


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
