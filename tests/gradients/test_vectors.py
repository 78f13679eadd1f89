"""The backward pass of the vectors of a neighbour list or matrix, at sizes of several tiles."""

import math
from functools import partial

import pytest
import torch

from gradients import reference
from gradients.reference import assert_gradients_match, twin
from spatial_hash import neighbor_list, neighbor_matrix
from support import assert_identical

each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
each_half = pytest.mark.parametrize("half", [False, True], ids=["full", "half"])


def atoms(count, dims, dtype, device):
    return (torch.rand(count, dims) * 3 - 1).to(device, dtype)


def cells(shape, dims, dtype, device):
    return (torch.eye(dims) + 0.2 * torch.rand(*shape, dims, dims)).to(device, dtype)


def check(positions, cutoff, cell, batch=None, spoil=None, **options):
    """Of a matrix if the options have a `k`."""
    given = {"positions": positions, "cell": cell, "queries": options.pop("queries", None)}
    call = neighbor_matrix if "k" in options else neighbor_list
    call = partial(call, cutoff=cutoff, batch=batch, **given, **options)
    without_gradient = call()
    leaves = [it.requires_grad_() for it in given.values() if it is not None]
    pairs = call()
    assert_identical(pairs, without_gradient)
    twins = {name: None if it is None else twin(it) for name, it in given.items()}
    expected = reference.vectors(pairs, batch=batch, **twins)
    twins = [it for it in twins.values() if it is not None]
    upstream = torch.randn(expected.shape)
    if spoil is not None:
        spoil(upstream, pairs.shifts.cpu())
    upstream[pairs[0].cpu() < 0] = math.nan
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


@pytest.mark.parametrize(
    "options", [{}, {"sort": "distance", "max_pairs": 9001}, {"k": 1}, {"k": 33}], ids=str
)
@pytest.mark.parametrize(("dims", "dtype"), [(2, torch.float64), (3, torch.float32)], ids=str)
def test_queries(device, algorithms, dims, dtype, options):
    for count, items, cell_shape in [(700, None, []), (4, 3, [3]), (2000, 3, [3]), (50, 2, None)]:
        positions, queries = (atoms(n, dims, dtype, device) for n in (900, count))
        positions[::50, 0], queries[1::50, 1] = math.nan, math.inf
        batch, query_batch = (items and torch.randint(items, [n]).to(device) for n in (900, count))
        cell = None if cell_shape is None else cells(cell_shape, dims, dtype, device)
        check(positions, 0.2, cell, batch, queries=queries, query_batch=query_batch, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
def test_a_matrix_and_sorted_lists_with_types(device, algorithms, dtype):
    batch, table = torch.randint(2, [900], device=device), torch.eye(2, device=device) + 0.15
    types = {"types": torch.randint(2, [900], device=device), "type_cutoffs": table}
    for options in [{"k": 12}, {"sort": "index", "half": True, **types}, {"sort": "i", **types}]:
        check(atoms(900, 3, dtype, device), 0.2, cells([2], 3, dtype, device), batch, **options)


@pytest.mark.parametrize("options", [{}, {"k": 2}], ids=["list", "matrix"])
@pytest.mark.parametrize(("count", "query_count"), [(0, 3), (3, 0)])
def test_no_atoms_or_no_queries(device, count, query_count, options):
    positions, queries = (atoms(n, 3, torch.float32, device) for n in (count, query_count))
    check(positions, 0.5, cells([], 3, torch.float32, device), queries=queries, **options)


@pytest.mark.parametrize(
    "call", [neighbor_list, partial(neighbor_matrix, k=9)], ids=["list", "matrix"]
)
def test_each_input_alone_and_positions_as_their_own_queries(device, call):
    given = {name: atoms(30, 3, torch.float64, device) for name in ("positions", "queries")}
    given["cell"] = cells([], 3, torch.float64, device)
    for names in [["positions"], ["queries"], ["cell"], ["positions", "queries"]]:

        def vectors(tensor, names=names):
            return call(cutoff=0.4, **{**given, **dict.fromkeys(names, tensor)}).vectors

        leaf = given[names[0]].clone().requires_grad_()
        assert torch.autograd.gradcheck(vectors, leaf, fast_mode=True, nondet_tol=1e-12)
