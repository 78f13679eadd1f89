"""`kernel_map` on LiDAR voxels, beside padded tables and pair lists, and in a whole convolution."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from spatial_hash import HashSet, gather, kernel_map, voxelize

from ..harness import Row, is_h100, load_cloud, median_ms, note_absent
from ..map_inputs import SCANS, scan_voxels

ITEMS, CHANNELS = 8, 32
KINDS = {
    "submanifold": {"kernel_size": 3, "submanifold": True},
    "kernel 2, stride 2": {"kernel_size": 2, "stride": 2},
    "kernel 3, stride 2": {"kernel_size": 3, "stride": 2, "padding": 1},
}
# On an H100. Of each kind, the fastest padded table that was timed, and WarpConvNet's pair lists.
RECORDED = {
    ("submanifold", 10**5): {"FlexGEMM's table": 0.074, "WarpConvNet": 0.530},
    ("submanifold", 10**6): {"FlexGEMM's table": 0.373, "WarpConvNet": 1.20},
    ("kernel 2, stride 2", 10**6): {"a HashSet's table": 0.333, "WarpConvNet": 1.52},
    ("kernel 3, stride 2", 10**6): {"FlexGEMM's table": 0.903},
}


def cube(low: int, high: int, device: torch.device) -> Tensor:
    """Offsets of `(item, x, y, z)`."""
    steps = torch.arange(low, high, dtype=torch.int32, device=device)
    return torch.cartesian_prod(steps.new_zeros(1), steps, steps, steps)


def padded_table(keys: Tensor, offsets: Tensor, kind: str) -> Tensor:
    """`[outputs, taps]`, composed from sets."""
    inputs = HashSet(len(keys), torch.int32, 4, keys.device, grow=False)
    inputs.insert(keys)
    if kind == "submanifold":
        return inputs.find_neighbors(keys, offsets)
    corners = keys.clone()
    if kind == "kernel 3, stride 2":
        corners = (keys[:, None] + offsets[offsets.amin(dim=1) >= 0]).flatten(0, 1)
    corners[:, 1:] &= ~1
    _, is_first = HashSet(len(corners), torch.int32, 4, keys.device, grow=False).insert(corners)
    return inputs.find_neighbors(corners[is_first], offsets)


def map_rows(device: str, size: int) -> Iterator[Row]:
    if (voxels := scan_voxels("lidar_sweep", size // ITEMS, device)) is None:
        return
    coords = voxels.repeat(ITEMS, 1)
    batch = torch.arange(ITEMS, dtype=torch.int32, device=device).repeat_interleave(len(voxels))
    keys = torch.cat([batch[:, None], coords], dim=1)
    for kind, options in KINDS.items():
        ours = partial(kernel_map, coords, batch=batch, **options)
        offsets = cube(2 - options["kernel_size"], 2, keys.device)
        theirs = partial(padded_table, keys, offsets, kind)
        pairs, (taps, outputs) = ours(), (table := theirs().T).ge(0).nonzero().T
        assert table.shape[1] == len(pairs.coords)
        assert torch.equal(taps.bincount().cpu(), pairs.offset_splits.diff())
        assert table[taps, outputs].sum() == pairs.inputs.sum()
        time = median_ms(ours, device)
        yield Row(kind, size, time, "a HashSet's table", median_ms(theirs, device))
        for peer, recorded in RECORDED.get((kind, size), {}).items() if is_h100(device) else ():
            yield Row(kind, size, time, f"{peer}, recorded", recorded)


def convolve(coords: Tensor, features: Tensor, weight: Tensor) -> Tensor:
    """A submanifold convolution with its map. The centre tap needs no pairs."""
    pairs = kernel_map(coords, 3, submanifold=True)
    sizes, centre = pairs.offset_splits.diff().tolist(), len(weight) // 2
    result = features @ weight[centre]
    taps = zip(weight, pairs.inputs.split(sizes), pairs.outputs.long().split(sizes), strict=True)
    for tap, (matrix, inputs, outputs) in enumerate(taps):
        if tap != centre:
            result.index_add_(0, outputs, gather(features, inputs) @ matrix)
    return result


@torch.no_grad()
def convolution_rows() -> Iterator[Row]:
    try:
        import spconv.pytorch as spconv
    except ImportError:
        note_absent("spconv, which is not installed")
        return
    layer = spconv.SubMConv3d(CHANNELS, CHANNELS, 3, bias=False).eval()
    weight = layer.weight.flatten(1, 3).permute(1, 2, 0).contiguous()
    for name, voxel_size in SCANS.items():
        if (cloud := load_cloud(name)) is None:
            continue
        coords = voxelize(cloud, voxel_size).coords
        coords -= coords.amin(dim=0)
        features, shape = torch.randn(len(coords), CHANNELS), (coords.amax(dim=0) + 1).tolist()
        keys = torch.nn.functional.pad(coords, (1, 0))

        def theirs(features: Tensor = features, keys: Tensor = keys, shape: list = shape) -> Tensor:
            return layer(spconv.SparseConvTensor(features, keys, shape, 1)).features

        ours = partial(convolve, coords, features, weight)
        # On several threads, some of spconv's rows come out wrong.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        torch.testing.assert_close(ours(), theirs(), rtol=1e-4, atol=1e-4)
        torch.set_num_threads(threads)
        times = [median_ms(call, "cpu", budget_s=1) for call in (ours, theirs)]
        yield Row(f"convolution with its map, {name}", len(coords), times[0], "spconv", times[1])


def run(device: str, sizes: list[int] | None) -> Iterator[Row]:
    for size in sizes or [10**5, 10**6]:
        yield from map_rows(device, size)
    if device == "cpu":
        yield from convolution_rows()
