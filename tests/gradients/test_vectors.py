"""The backward pass of a neighbour list's vectors, at sizes of several tiles."""

import math

import pytest
import torch

from gradients import reference
from gradients.reference import assert_gradients_match, twin
from spatial_hash import neighbor_list
from support import assert_identical

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
each_half = pytest.mark.parametrize("half", [False, True], ids=["full", "half"])


def atoms(count, dims, dtype, device):
    return (torch.rand(count, dims) * 3 - 1).to(device, dtype)


def cells(shape, dims, dtype, device):
    return (torch.eye(dims) + 0.2 * torch.rand(*shape, dims, dims)).to(device, dtype)


def check(positions, cutoff, cell, batch=None, spoil=None, **options):
    without_gradient = neighbor_list(positions, cutoff, cell, batch=batch, **options)
    leaves = [it.requires_grad_() for it in (positions, cell) if it is not None]
    pairs = neighbor_list(positions, cutoff, cell, batch=batch, **options)
    assert_identical(pairs, without_gradient)
    twins = [twin(it) for it in leaves]
    expected = reference.vectors(pairs, twins[0], None if cell is None else twins[1], batch)
    upstream = torch.randn(expected.shape)
    if spoil is not None:
        spoil(upstream, pairs.shifts.cpu())
    upstream[pairs.i.cpu() < 0] = math.nan
    assert_gradients_match(pairs.vectors, leaves, expected, twins, upstream)


@each_dtype
@each_half
@pytest.mark.parametrize(("dims", "cutoff"), [(1, 0.01), (2, 0.08), (3, 0.2)])
def test_one_cell(device, algorithms, dims, cutoff, half, dtype):
    check(atoms(1500, dims, dtype, device), cutoff, cells([], dims, dtype, device), half=half)


def test_many_tiles(device, algorithms):
    check(atoms(20_000, 3, torch.float32, device), 0.07, cells([], 3, torch.float32, device))


@each_dtype
@each_half
@pytest.mark.parametrize(("items", "cutoff"), [(3, 0.3), (400, 1.1)])
@pytest.mark.parametrize("dims", [2, 3])
def test_a_cell_for_each_item(device, algorithms, dims, items, cutoff, half, dtype):
    # The last cell has no atoms.
    batch = torch.randint(items, [900], device=device, dtype=torch.int32)
    cell = cells([items + 1], dims, dtype, device)
    check(atoms(900, dims, dtype, device), cutoff, cell, batch, half=half)


@pytest.mark.parametrize(("shape", "items"), [((), 4), ((1,), 1), ((1,), None)], ids=str)
def test_one_cell_for_all_items(device, algorithms, shape, items):
    batch = None if items is None else torch.randint(items, [500], device=device)
    check(atoms(500, 3, torch.float32, device), 0.3, cells(shape, 3, torch.float32, device), batch)


@each_half
def test_open_axes_and_atoms_that_are_not_finite(device, algorithms, half):
    positions = atoms(1500, 3, torch.float32, device)
    positions[::9, 2] = math.nan
    check(positions.clone(), 0.4, None, half=half)
    check(positions, 0.3, cells([], 3, torch.float32, device), pbc=[True, False, True], half=half)


@each_half
def test_an_atom_and_its_own_images(device, algorithms, half):
    check(atoms(2, 3, torch.float64, device), 7.0, cells([], 3, torch.float64, device), half=half)


@each_dtype
@each_half
@pytest.mark.parametrize("max_pairs", [0, 1, 4097, 30_001])
def test_a_cut_or_padded_list(device, algorithms, max_pairs, half, dtype):
    positions, batch = atoms(1000, 3, dtype, device), torch.randint(2, [1000], device=device)
    check(positions, 0.2, cells([2], 3, dtype, device), batch, half=half, max_pairs=max_pairs)


@pytest.mark.parametrize(
    ("dtype", "cell_dtype"),
    [
        (torch.float16, torch.float16),
        (torch.float32, torch.float64),
        (torch.float64, torch.float32),
    ],
    ids=str,
)
def test_other_dtypes(device, dtype, cell_dtype):
    check(atoms(400, 3, dtype, device), 0.3, cells([], 3, cell_dtype, device))


@each_dtype
@each_half
def test_an_upstream_gradient_that_is_not_finite(device, algorithms, half, dtype):
    def spoil(upstream, _):
        upstream[5::400, 0], upstream[6::500, :2] = math.inf, -math.inf
        upstream[7::3000, 2] = math.nan

    check(atoms(1000, 3, dtype, device), 0.5, None, spoil=spoil, half=half)


@each_dtype
def test_an_infinite_upstream_gradient_reaches_the_cell(device, algorithms, dtype):
    def spoil(upstream, shifts):
        upstream[shifts.ne(0).all(1).nonzero()[0], 1] = math.inf

    check(atoms(300, 3, dtype, device), 0.3, cells([], 3, dtype, device), spoil=spoil)


@pytest.mark.parametrize("count", [0, 1])
def test_no_pairs(device, algorithms, count):
    check(atoms(count, 3, torch.float32, device), 0.1, cells([], 3, torch.float32, device))
