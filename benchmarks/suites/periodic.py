"""`neighbor_list` on a box of water tiled to size, beside vesin and our own open search."""

import importlib.util
from collections.abc import Iterator
from functools import partial

import torch

from spatial_hash import neighbor_list, radius_search

from ..harness import Row, load_cloud, median_ms, note_absent

CUTOFF = 5.0
PAIRS_OF_ONE_BOX = 137_864


def tiled(box: torch.Tensor, cell: torch.Tensor, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    """At least `size` atoms, and their cell."""
    copies = [1, 1, 1]
    while len(box) * copies[0] * copies[1] * copies[2] < size:
        copies[copies.index(min(copies))] += 1
    offsets = torch.cartesian_prod(*map(torch.arange, copies)).double() @ cell
    return (offsets[:, None] + box).reshape(-1, 3), cell * torch.tensor(copies)[:, None]


def beside_vesin(positions: torch.Tensor, cell: torch.Tensor, half: bool) -> Row:
    import vesin

    # One calculator reuses its memory, and `copy=False` returns views of it.
    calculator = vesin.NeighborList(
        cutoff=CUTOFF, full_list=not half, n_threads=torch.get_num_threads()
    )
    theirs = partial(calculator.compute, positions.numpy(), cell.numpy(), True, "PSD", copy=False)
    ours = partial(neighbor_list, positions, CUTOFF, cell, half=half)
    assert len(theirs()[0]) == ours().count
    times = [median_ms(call, "cpu", budget_s=1.5) for call in (ours, theirs)]
    return Row(
        f"neighbor_list, water, {'half' if half else 'full'}",
        len(positions),
        times[0],
        "vesin",
        times[1],
    )


def beside_open_search(positions: torch.Tensor, cell: torch.Tensor, device: str) -> Iterator[Row]:
    ours = partial(neighbor_list, positions, CUTOFF, cell)
    search = partial(radius_search, positions, CUTOFF, exclude_self=True, return_distances=True)
    case = f"neighbor_list, water, {str(positions.dtype).removeprefix('torch.')}"
    theirs = median_ms(search, device)
    yield Row(case, len(positions), median_ms(ours, device), "our open radius_search", theirs)
    if device == "cuda":
        length, graph = int(ours().count), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            ours(max_pairs=length)
        replay = median_ms(graph.replay, device)
        yield Row(f"{case}, graph", len(positions), replay, "our open radius_search", theirs)


def run(device: str, sizes: list[int] | None) -> Iterator[Row]:
    box, box_cell = load_cloud("water_box"), load_cloud("water_box.cell")
    if box is None or box_cell is None:
        return
    for size in sizes or [len(box), 10**5, 10**6]:
        positions, cell = (tensor.to(device) for tensor in tiled(box, box_cell, size))
        assert (
            neighbor_list(positions, CUTOFF, cell).count
            == len(positions) // len(box) * PAIRS_OF_ONE_BOX
        )
        for dtype in (torch.float64, torch.float32):
            yield from beside_open_search(positions.to(dtype), cell.to(dtype), device)
        if device == "cpu" and importlib.util.find_spec("vesin"):
            yield from (beside_vesin(positions, cell, half) for half in (False, True))
        elif device == "cpu":
            note_absent("vesin, which is not installed")
