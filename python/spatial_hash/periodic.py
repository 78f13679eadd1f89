"""Neighbour lists in periodic boxes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._arguments import checked_arguments


class NeighborList(NamedTuple):
    """E pairs of atoms, in the same order on every run.

    Attributes:
        i: int64 ``[E]``, the first atom, or the query. Padding is -1.
        j: int64 ``[E]``, the second atom. Padding is -1.
        shifts: int32 ``[E, D]``, the whole cells added to atom ``j``. Padding is 0.
        vectors: ``[E, D]``, ``positions[j] - positions[i] + shifts @ cell``. Padding is 0.
        count: 0-d int64, the number of pairs that exist, which may exceed ``max_pairs``.
    """

    i: Tensor
    j: Tensor
    shifts: Tensor
    vectors: Tensor
    count: Tensor  # type: ignore[assignment]


class NeighborMatrix(NamedTuple):
    """The nearest atoms of each of Q atoms or queries, in rows of k.

    Attributes:
        index: int32 ``[Q, k]``, the atoms. Padding is -1.
        shifts: int32 ``[Q, k, D]``, the whole cells added to each. Padding is 0.
        vectors: ``[Q, k, D]``, from the row's atom or query to each. Padding is 0.
        counts: int32 ``[Q]``, the entries of each row that are no padding.
        truncated: bool ``[Q]``, true where more than ``k`` were within the cutoff.
    """

    index: Tensor  # type: ignore[assignment]
    shifts: Tensor
    vectors: Tensor
    counts: Tensor
    truncated: Tensor


@checked_arguments
def neighbor_list(
    positions: Tensor,
    cutoff: float,
    cell: Tensor | None = None,
    pbc: bool | int | list[bool] | tuple[bool, bool, bool] | Tensor = True,
    batch: Tensor | None = None,
    half: bool = False,
    max_pairs: int | None = None,
    queries: Tensor | None = None,
    query_batch: Tensor | None = None,
    sort: str | None = None,
    types: Tensor | None = None,
    type_cutoffs: Tensor | None = None,
) -> NeighborList:
    """Lists every pair of atoms, and of their periodic images, strictly closer than ``cutoff``.

    Vectors are computed and compared in float64, so both devices give the same pairs, and a full
    list holds each pair's mirror. An atom pairs with its own images, but not with itself.
    ``vectors`` is differentiable in ``positions``, ``queries`` and ``cell``.

    Args:
        positions: ``[N, D]`` with D of 1 to 3, inside the cell or not. Half types are returned as
            float32. An atom with NaN or infinity is in no pair.
        cutoff: positive and finite. It may exceed the cell.
        cell: ``[D, D]``, one lattice vector per row, or ``[B, D, D]`` for each batch item. The row
            of an open axis may be zero; the others must be independent, in any basis of their
            lattice. ``None`` is all open.
        pbc: which axes are periodic: one flag, D flags, or a bool tensor ``[D]`` or ``[B, D]``.
        batch: an integer for each atom, in any order. Pairs share it, and it selects the cell.
        half: keeps one of each pair and its mirror: ``i < j``, and for ``i == j`` the
            lexicographically positive shift.
        max_pairs: pads or cuts the list to this length, so that the call never waits for the
            device. Otherwise it waits once. Check ``0 <= count <= max_pairs``.
        queries: ``[Q, D]``, like ``positions``. ``i`` then indexes them, and a query on an atom
            pairs with it. Vectors start at them. They cannot be used with ``half`` or ``types``.
        query_batch: as ``batch``, for ``queries``. With ``queries``, give both or neither.
        sort: ``"i"`` orders by ``i``; ``"index"`` by ``i``, ``j`` and shift; ``"distance"`` by
            ``i``, the float64 squared length, ``j`` and shift. With ``None`` the order is fastest,
            and arbitrary: the devices may differ.
        types: an integer from 0 to T - 1 for each atom.
        type_cutoffs: symmetric floats ``[T, T]``, given with ``types``. A pair must also be
            strictly closer than the entry of its two types.

    Returns:
        ``(i, j, shifts, vectors, count)``, as :class:`NeighborList` describes.
    """
    flags, pbc_tensor = axis_flags(pbc)
    i, j, shifts, vectors, count = torch.ops.spatial_hash._neighbor_list_v2(
        positions, cutoff, cell, flags, pbc_tensor, batch, half, max_pairs, queries, query_batch,
        sort, types, type_cutoffs,
    )  # fmt: skip
    return NeighborList(i, j, shifts, vectors, count)


@checked_arguments
def neighbor_matrix(
    positions: Tensor,
    cutoff: float,
    k: int,
    cell: Tensor | None = None,
    pbc: bool | int | list[bool] | tuple[bool, bool, bool] | Tensor = True,
    batch: Tensor | None = None,
    queries: Tensor | None = None,
    query_batch: Tensor | None = None,
) -> NeighborMatrix:
    """The first ``k`` pairs of each row of ``neighbor_list(sort="distance")``.

    The shapes are fixed, so the call never waits, and can be captured in a CUDA graph. Since a GPU
    cannot raise without waiting, a bad cell or position there gives padding and counts of -1.
    ``vectors`` is differentiable in ``positions``, ``queries`` and ``cell``.

    Args:
        k: from 1 to 65,536.

    The other arguments are those of :func:`neighbor_list`.

    Returns:
        ``(index, shifts, vectors, counts, truncated)``, as :class:`NeighborMatrix` describes.
    """
    flags, pbc_tensor = axis_flags(pbc)
    index, shifts, vectors, counts, truncated = torch.ops.spatial_hash._neighbor_matrix(
        positions, cutoff, k, cell, flags, pbc_tensor, batch, queries, query_batch
    )
    return NeighborMatrix(index, shifts, vectors, counts, truncated)


def axis_flags(
    pbc: bool | int | list[bool] | tuple[bool, bool, bool] | Tensor,
) -> tuple[list[int], Tensor | None]:
    """`pbc` as the operators take it: flags, and a tensor that stands for them if it is one."""
    if isinstance(pbc, Tensor):
        return [1], pbc
    if isinstance(pbc, bool):
        return [int(pbc)], None
    if isinstance(pbc, int):
        return [pbc], None
    if not torch.jit.is_scripting():
        return _listed_flags(pbc)
    # TorchScript takes the members of a union one at a time.
    if torch.jit.isinstance(pbc, list[bool]):
        return [int(flag) for flag in pbc], None
    return [int(pbc[0]), int(pbc[1]), int(pbc[2])], None


def _listed_flags(pbc: Any) -> tuple[list[int], Tensor | None]:
    """Takes NumPy's flags and arrays too."""
    if getattr(pbc, "ndim", 1) == 0:
        return [int(pbc)], None
    return [int(flag) for flag in pbc], None
