"""The pairs of a sparse convolution."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._arguments import checked_arguments

Sizes = int | list[int] | tuple[int, int] | tuple[int, int, int]


class KernelMap(NamedTuple):
    """The W output voxels of a convolution, and its P pairs.

    Attributes:
        coords: int32 ``[W, D]``, in order of first appearance, by input and then tap.
        batch: int32 ``[W]``, each output's batch item. Empty without ``batch``.
        inputs: int32 ``[P]``, each pair's input row.
        outputs: int32 ``[P]``, each pair's output row. Within a tap they ascend, and neither
            they nor ``inputs`` repeat.
        offset_splits: int64 ``[T + 1]``, on the CPU. Tap ``t``, in the order of
            ``Conv3d.weight.flatten(2)``, has the pairs ``offset_splits[t]:offset_splits[t + 1]``.
    """

    coords: Tensor
    batch: Tensor
    inputs: Tensor
    outputs: Tensor
    offset_splits: Tensor


@checked_arguments
def kernel_map(
    coords: Tensor,
    kernel_size: Sizes,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    batch: Tensor | None = None,
    submanifold: bool = False,
) -> KernelMap:
    """Lists, for each tap of a convolution over voxels, which input each output reads.

    Output ``o`` reads input ``o * stride - padding + tap * dilation``, and exists if any such input
    does. The grid is unbounded, so an output may be negative. The result is the same on every run
    and device, and on CUDA the call waits for the device, once.

    Args:
        coords: integers ``[V, D]`` within int32, with D of 1 to 3. Repeats within a batch item
            raise, as does an output beyond int32.
        kernel_size, stride, padding, dilation: an int, or one for each axis, as in ``Conv3d``.
        batch: an integer for each voxel, within int32, in any order. A pair's voxels share it.
        submanifold: whether the outputs are the inputs, in their order. The kernel is then odd and
            centred, and ``stride`` and ``padding`` must have their defaults.
    """
    voxels, items, inputs, outputs, splits = torch.ops.spatial_hash._kernel_map(
        coords,
        _per_axis(kernel_size),
        _per_axis(stride),
        _per_axis(padding),
        _per_axis(dilation),
        batch,
        submanifold,
    )
    return KernelMap(voxels, items, inputs, outputs, splits)


def _per_axis(sizes: Sizes) -> list[int]:
    if isinstance(sizes, int):
        return [sizes]
    if not torch.jit.is_scripting():
        return _ints(sizes)
    # TorchScript takes the members of a union one at a time.
    if torch.jit.isinstance(sizes, list[int]):
        return [one for one in sizes]
    if torch.jit.isinstance(sizes, tuple[int, int]):
        return [sizes[0], sizes[1]]
    return [sizes[0], sizes[1], sizes[2]]  # type: ignore[misc]


def _ints(sizes: Any) -> list[int]:
    """Takes NumPy's numbers and arrays too."""
    is_sequence = isinstance(sizes, list | tuple) or getattr(sizes, "ndim", 0) > 0
    return [operator.index(one) for one in (sizes if is_sequence else [sizes])]
