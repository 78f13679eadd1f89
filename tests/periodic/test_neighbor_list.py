import itertools
import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from spatial_hash import neighbor_list
from support import no_waiting, threads

PBCS = list(itertools.product([True, False], repeat=3))
NAN, INF = math.nan, math.inf


def as_rows(i, j, shifts):
    return sorted(map(tuple, np.column_stack([i, j, shifts]).tolist()))


def rows_of(pairs):
    assert pairs.count == len(pairs.i)
    return as_rows(pairs.i.cpu(), pairs.j.cpu(), pairs.shifts.cpu())


def brute_force(positions, cutoff, cell, pbc):
    """Tries, for each two atoms, every shift around the one that brings them closest."""
    positions, cell = positions.cpu().double().numpy(), cell.cpu().double().numpy()
    duals = np.linalg.pinv(cell * np.array(pbc)[:, None]) * np.array(pbc)
    spans = np.ceil(cutoff * np.linalg.norm(duals, axis=0) + 0.5).astype(int) * np.array(pbc)
    around = np.array(list(itertools.product(*[range(-span, span + 1) for span in spans])))
    atoms = np.flatnonzero(np.isfinite(positions).all(axis=1))
    apart = positions[None, atoms] - positions[atoms, None]
    shifts = (around - np.rint(apart @ duals)[:, :, None]).astype(int)
    i, j, k = np.nonzero(((apart[:, :, None] + shifts @ cell) ** 2).sum(axis=-1) < cutoff**2)
    rows = as_rows(atoms[i], atoms[j], shifts[i, j, k])
    return [row for row in rows if row[0] != row[1] or any(row[2:])]


def check(positions, cutoff, cell, pbc):
    expected = brute_force(positions, cutoff, cell, pbc)
    pairs = neighbor_list(positions, cutoff, cell, pbc)
    assert rows_of(pairs) == expected
    exact = positions.double()
    vectors = exact[pairs.j] - exact[pairs.i] + pairs.shifts.double() @ cell.double()
    torch.testing.assert_close(pairs.vectors, vectors.to(pairs.vectors.dtype))
    zero = (0,) * len(pbc)
    half = [row for row in expected if (row[1], row[2:]) > (row[0], zero)]
    assert rows_of(neighbor_list(positions, cutoff, cell, pbc, half=True)) == half


def crystal(device, atoms=20, side=3.0, dims=3):
    cell = side * (torch.eye(dims) + torch.rand(dims, dims) * 0.8 - 0.4).double()
    positions = (torch.rand(atoms, dims).double() * 5 - 2) @ cell
    return positions.to(device), cell.to(device)


def along_x(device, *xs):
    return torch.tensor([[x, 0, 0] for x in xs], dtype=torch.float64, device=device)


def cube(device, side):
    return torch.eye(3, dtype=torch.float64, device=device) * side


@pytest.mark.parametrize("pbc", PBCS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_equals_brute_force(device, pbc, dtype):
    for atoms, side in [(60, 6.0), (5, 1.1)]:
        positions, cell = crystal(device, atoms, side)
        check(positions.to(dtype), 2.5, cell.to(dtype), pbc)
        cell[[not flag for flag in pbc]] = 0
        check(positions.to(dtype), 2.5, cell, pbc)


@pytest.mark.parametrize("pbc", [[True], [False], [True, True], [False, True]])
def test_one_and_two_dimensions(device, pbc):
    positions, cell = crystal(device, dims=len(pbc))
    check(positions, 4.0, cell, pbc)
    as_tensor = neighbor_list(positions, 4.0, cell, torch.tensor(pbc, device=device))
    assert rows_of(as_tensor) == brute_force(positions, 4.0, cell, pbc)


@pytest.mark.parametrize("pbc", PBCS)
@pytest.mark.parametrize("peer", ["vesin", "ase.neighborlist"])
def test_equals_vesin_and_ase(device, pbc, peer):
    module, ase = pytest.importorskip(peer), pytest.importorskip("ase")
    theirs = module.ase_neighbor_list if peer == "vesin" else module.neighbor_list
    for count, side in [(300, 12.0), (7, 2.0)]:
        positions, cell = crystal("cpu", count, side)
        atoms = ase.Atoms(positions=positions.numpy(), cell=cell.numpy(), pbc=pbc)
        ours = neighbor_list(positions.to(device), 3.5, cell.to(device), atoms.pbc)
        assert rows_of(ours) == as_rows(*theirs("ijS", atoms, 3.5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_water_box_gives_its_reference_counts(device, data, dtype):
    positions, cell = (
        torch.from_numpy(np.load(data / f"clouds/water_box{part}.npy")).to(device, dtype)
        for part in ("", ".cell")
    )
    reference = json.loads((data / "clouds/reference.json").read_text())["water_box"]
    for cutoff, count in reference["cutoffs"].items():
        assert neighbor_list(positions, float(cutoff), cell).count == count
        assert neighbor_list(positions, float(cutoff), cell, half=True).count == count // 2


def test_a_large_lattice_with_pairs_exactly_at_the_cutoff(device):
    side = torch.arange(56, dtype=torch.float32, device=device)
    positions = torch.cartesian_prod(side, side, side) - 77
    for cutoff, each in [(1.0, 0), (1.0 + 1e-12, 6), (2.0, 26)]:
        pairs = neighbor_list(positions, cutoff, cube(device, 56))
        assert (pairs.i.bincount(minlength=56**3) == each).all()
        assert (pairs.vectors.norm(dim=1) <= cutoff).all() and not pairs.vectors.sum(0).any()


def test_a_list_longer_than_the_count_can_note(device):
    positions = torch.rand(9000, 1, device=device)
    pairs = neighbor_list(positions, 2.0, half=True)
    assert torch.equal(pairs.j.bincount(), torch.arange(9000, device=device))
    assert torch.equal(pairs.vectors, positions[pairs.j] - positions[pairs.i])


def test_an_atom_meets_its_own_images(device):
    counts = [
        neighbor_list(along_x(device, 0.3), r, cube(device, 1)).count for r in (1, 1.1, 1.5, 2.1)
    ]
    assert counts == [0, 6, 18, 32]


def test_shifts_absorb_atoms_outside_the_cell(device):
    pairs = neighbor_list(along_x(device, 0.5, 29.5), 1.5, cube(device, 10))
    assert rows_of(pairs) == [(0, 1, -3, 0, 0), (1, 0, 3, 0, 0)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("x", [-1e-30, 0.0])
def test_wrapping_that_rounds_up_to_the_cell_edge(device, dtype, x):
    pairs = neighbor_list(along_x(device, x, 3.5).to(dtype), 1.0, cube(device, 4).to(dtype))
    assert rows_of(pairs) == [(0, 1, -1, 0, 0), (1, 0, 1, 0, 0)]
    assert pairs.vectors.norm(dim=1).tolist() == [0.5, 0.5]


def test_a_flat_negative_cloud_with_no_cell(device):
    positions = along_x(device, -10, -10.5, -11.25, -40, 1e300, NAN)
    positions[:, 1], positions[:, 2] = -20, -30
    pairs = neighbor_list(positions, 1.0)
    assert [row[:2] for row in rows_of(pairs)] == [(0, 1), (1, 0), (1, 2), (2, 1)]
    assert pairs.vectors.norm(dim=1).sort().values.tolist() == [0.5, 0.5, 0.75, 0.75]


def test_every_pair_near_the_cutoff_has_its_mirror(device):
    steps = torch.arange(10, dtype=torch.float64, device=device) * 0.1
    positions = torch.cartesian_prod(steps, steps, steps) + 123.4
    rows = rows_of(neighbor_list(positions, 0.1, cube(device, 1)))
    assert 0 < len(rows) < 6000
    assert sorted((j, i, -x, -y, -z) for i, j, x, y, z in rows) == rows


@pytest.mark.parametrize("per_item", ["cell", "pbc", "both", "neither"])
def test_batches_in_any_order(device, per_item):
    positions, cell = crystal(device, 60)
    cells = torch.stack([crystal(device, side=side)[1] for side in (2, 9, 3, 4)])
    flags = torch.tensor(PBCS[:4], device=device)
    cell = cells if per_item in ("cell", "both") else cell
    pbc = flags if per_item in ("pbc", "both") else flags[1]
    batch = torch.tensor([3, 0, 2], device=device)[torch.randint(3, (60,))]
    expected = []
    for item in range(4):
        atoms = (batch == item).nonzero().flatten().tolist()
        own = cell.expand(4, 3, 3)[item], pbc.expand(4, 3)[item].tolist()
        expected += [
            (atoms[i], atoms[j], *s) for i, j, *s in brute_force(positions[atoms], 3, *own)
        ]
    assert rows_of(neighbor_list(positions, 3.0, cell, pbc, batch)) == sorted(expected)


@pytest.mark.parametrize("spare", [-(10**9), -37, 0, 300])
def test_max_pairs_pads_or_cuts(device, spare):
    positions, cell = crystal(device)
    whole = neighbor_list(positions, 2.5, cell)
    length = max(len(whole.i) + spare, 0)
    fixed = neighbor_list(positions, 2.5, cell, max_pairs=length)
    assert fixed.count == whole.count and fixed.count.shape == ()
    assert [field.dtype for field in fixed] == [
        torch.long,
        torch.long,
        torch.int,
        cell.dtype,
        torch.long,
    ]
    for part, of_whole, padding in zip(fixed[:4], whole[:4], [-1, -1, 0, 0], strict=True):
        assert len(part) == length and torch.equal(part[: len(of_whole)], of_whole[:length])
        assert (part[len(of_whole) :] == padding).all()


@pytest.mark.parametrize("max_pairs", [None, 3])
def test_no_atoms(device, max_pairs):
    positions = torch.zeros(0, 3, device=device, requires_grad=True)
    cells, batch = cube(device, 2)[None].requires_grad_(), torch.arange(0, device=device)
    pairs = neighbor_list(positions, 1.0, cells, batch=batch, max_pairs=max_pairs)
    assert pairs.count == 0 and pairs.vectors.shape == (max_pairs or 0, 3)


def test_same_order_on_any_number_of_threads(device):
    positions, cell = crystal(device, 10_000, 30.0)
    with threads(1):
        expected = neighbor_list(positions, 2.0, cell)
    with threads(3):
        assert all(map(torch.equal, neighbor_list(positions, 2.0, cell), expected))
    assert rows_of(expected) == rows_of(neighbor_list(positions.cpu(), 2.0, cell.cpu()))


@pytest.mark.parametrize("max_pairs", [None, 150])
@pytest.mark.parametrize("batched", [False, True])
def test_first_and_second_derivatives(device, max_pairs, batched):
    positions, cell = crystal(device, 5, 2.5)
    batch = torch.tensor([1, 0, 1, 1, 0], device=device) if batched else None
    cell = torch.stack([cell, cell * 0.7]) if batched else cell
    inputs = positions.requires_grad_(), cell.requires_grad_()

    def energies(positions, cell):
        pairs = neighbor_list(positions, 2.0, cell, batch=batch, max_pairs=max_pairs)
        assert 0 < pairs.count <= 150 and pairs.shifts.any()
        return pairs.vectors.sin().sum(0)

    assert torch.equal(energies(*inputs), energies(positions.detach(), cell.detach()))
    assert torch.autograd.gradcheck(energies, inputs, nondet_tol=1e-10)
    assert torch.autograd.gradgradcheck(energies, inputs, nondet_tol=1e-10)


def test_padding_and_lost_atoms_get_no_gradient(device):
    positions = along_x(device, NAN, 0, 0.5, INF).requires_grad_()
    pairs = neighbor_list(positions, 1.0, cube(device, 4), half=True, max_pairs=4)
    assert pairs.vectors[:, 0].tolist() == [0.5, 0, 0, 0]
    pairs.vectors.sum().backward()
    assert positions.grad[:, 0].tolist() == [0, -1, 1, 0]


@pytest.mark.caching_allocator
def test_replays_in_a_cuda_graph_as_atoms_and_cell_change(cuda):
    positions, cell = crystal(cuda, 200, 8.0)
    with no_waiting():
        neighbor_list(positions, 2.5, cell, max_pairs=40_000)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = neighbor_list(positions, 2.5, cell, max_pairs=40_000)
    for side in (9.0, 5.0):
        for tensor, new in zip([positions, cell], crystal(cuda, 200, side), strict=True):
            tensor.copy_(new)
        graph.replay()
        assert all(
            map(torch.equal, replayed, neighbor_list(positions, 2.5, cell, max_pairs=40_000))
        )
    cell.zero_()
    graph.replay()
    assert replayed.count == -1 and (replayed.i == -1).all() and not replayed.vectors.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": torch.zeros(2, 4)}, "positions must have shape"),
        ({"positions": torch.full((2, 3), 1e10)}, "positions must lie within 1000000000 cells"),
        ({"cutoff": 0.0}, "cutoff must be positive"),
        ({"cutoff": 1e-15}, "cell must have edges within"),
        ({"cutoff": 1e6}, "at most 1048576 periodic images"),
        ({"cell": torch.ones(3)}, "cell must have shape"),
        ({"cell": torch.eye(3).bool()}, "cell must hold floats"),
        ({"cell": torch.zeros(3, 3)}, "cell must not be singular"),
        ({"cell": torch.zeros(3, 3), "pbc": [False, True, False]}, "cell must not be singular"),
        ({"cell": torch.ones(3, 3), "pbc": [True, True, False]}, "cell must not be singular"),
        ({"cell": torch.arange(9.0).view(3, 3)}, "cell must not be singular"),
        ({"cell": torch.arange(9.0).view(3, 3) / 7}, "singular"),
        ({"cell": torch.zeros(3, 3), "positions": torch.zeros(0, 3)}, "cell must not be singular"),
        ({"cell": torch.full((3, 3), NAN)}, "cell must be finite"),
        ({"cell": torch.eye(3).expand(2, 3, 3)}, "batch must be given with 2 cells"),
        ({"cell": torch.eye(3)[None], "batch": torch.tensor([0, 1])}, "below the number of cells"),
        ({"cell": torch.eye(3)[None], "batch": torch.tensor([-1, 0])}, "batch must be at least 0"),
        ({"pbc": [True, True]}, "pbc must be one flag or 3"),
        ({"pbc": torch.ones(3)}, "pbc must be bool"),
        (
            {"pbc": torch.ones(2, 3).bool(), "cell": torch.eye(3)[None]},
            "pbc must have a row for each",
        ),
        ({"max_pairs": -1}, "max_pairs must be from 0"),
        ({"max_pairs": 2**32 + 1}, "max_pairs must be from 0"),
    ],
)
def test_bad_arguments(device, change, message):
    given = {"positions": torch.zeros(2, 3), "cutoff": 1.0, "cell": torch.eye(3), **change}
    given = {name: it.to(device) if torch.is_tensor(it) else it for name, it in given.items()}
    with pytest.raises(RuntimeError, match=message):
        neighbor_list(**given)


@pytest.mark.parametrize("name", ["cell", "batch"])
def test_mixed_devices(cuda, name):
    other = {"cell": torch.eye(3), "batch": torch.arange(2)}[name]
    with pytest.raises(RuntimeError, match=f"{name} must be on the device of positions"):
        neighbor_list(torch.zeros(2, 3, device=cuda), 1.0, **{name: other})


@pytest.mark.parametrize(("atoms", "side"), [(300_000, 100.0), (3000, 0.03)])
def test_a_list_too_long_to_hold_is_refused(device, atoms, side):
    with pytest.raises(torch.OutOfMemoryError, match="pairs or more"):
        neighbor_list(torch.rand(atoms, 3, device=device) / 100, 1.0, cube(device, side))


def test_a_few_long_rows_do_not_get_a_list_refused(device):
    """If every atom had the clump's number of pairs, the list would be well past the limit."""
    clump = 20_000
    positions = torch.zeros(400_000, 1, device=device)
    positions[clump:, 0] = 2 * torch.arange(clump, len(positions))
    assert neighbor_list(positions, 1.0, max_pairs=1).count == clump * (clump - 1)


@given(st.data())
def test_hostile_arguments_are_right(device, data):
    dtype = data.draw(st.sampled_from([torch.half, torch.float32, torch.float64]))
    # Eighths are exact in every sum, so pairs exactly at the cutoff have one right answer.
    numbers = st.integers(-40, 40).map(lambda n: n / 8) | st.sampled_from([NAN, INF, -0.0, 2.0**15])
    pool = torch.tensor(data.draw(st.lists(numbers, min_size=40, max_size=40)), dtype=dtype)
    strides = data.draw(st.integers(0, 3)), data.draw(st.integers(0, 5))
    positions = pool.to(device).as_strided((data.draw(st.integers(0, 9)), 3), strides, 1)
    cell = torch.tensor(data.draw(st.lists(st.integers(-3, 3), min_size=9, max_size=9))).view(3, 3)
    cell = (cell + 2 * torch.eye(3)).to(device).T
    pbc, cutoff = data.draw(st.sampled_from(PBCS)), data.draw(st.sampled_from([0.125, 1.0, 2.5]))
    if not any(pbc) or torch.linalg.matrix_rank(cell.cpu()[list(pbc)]) == sum(pbc):
        check(positions, cutoff, cell, pbc)
    else:
        with pytest.raises(RuntimeError, match="singular"):
            neighbor_list(positions, cutoff, cell, pbc)


@pytest.mark.parametrize(
    ("cutoff", "side"), [(1e-150, 1e-149), (1e-150, 1e-140), (1.0, 1e10), (1e150, 1e151)]
)
def test_extreme_lengths_work(device, cutoff, side):
    pairs = neighbor_list(along_x(device, 0, 0), cutoff, cube(device, side))
    assert rows_of(pairs) == [(0, 1, 0, 0, 0), (1, 0, 0, 0, 0)]


@pytest.mark.parametrize(
    ("cutoff", "side", "message"),
    [
        *[(cutoff, 0.0, "not be singular") for cutoff in (5e-324, 1.0, 1.7e308)],
        *[(1.0, side, "not be singular") for side in (1e-300, 1e308)],
        *[(cutoff, 1e-150, "have at most 1048576 periodic") for cutoff in (1.0, 1e150, 1.7e308)],
        *[(cutoff, 1e150, "have edges within") for cutoff in (5e-324, 1e-150, 1.0)],
        (
            1.0,
            1e12,
            r"have edges within 68719476736 times the cutoff, 1e0 .* got \[\[1000000000000",
        ),
    ],
)
def test_lengths_beyond_the_limits_blame_the_cell(device, cutoff, side, message):
    with pytest.raises(RuntimeError, match=f"cell must {message}"):
        neighbor_list(along_x(device, 0, 0), cutoff, cube(device, side))
