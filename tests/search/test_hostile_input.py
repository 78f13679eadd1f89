"""Bad arguments, damaged state and the limits."""

import contextlib
import math

import pytest
import torch

from neighbor_reference import brute_force
from spatial_hash import radius_knn, radius_search
from support import assert_same

ops = torch.ops.spatial_hash
ZEROS = torch.zeros(4).long()

BAD_FOR_BOTH = [
    ({"points": torch.zeros(4)}, r"points must have shape \[N, D\] with D of 1 to 3, got \[4\]"),
    ({"points": torch.zeros(4, 4)}, "points must have shape"),
    ({"points": torch.zeros(4, 0)}, "points must have shape"),
    ({"points": torch.zeros(4, 3).long()}, "points must be float16, .* got int64"),
    *[({"radius": r}, "radius must be positive") for r in (0, -1, math.nan)],
    ({"metric": "l2"}, 'metric must be "L1", "L2" or "Linf", got "l2"'),
    (
        {"queries": torch.zeros(2, 2)},
        r"queries must have shape \[Q, 3\], like points, got \[2, 2\]",
    ),
    (
        {"queries": torch.zeros(2, 3).double()},
        "queries must have the dtype of points, float32, got",
    ),
    ({"queries": torch.zeros(2, 3), "exclude_self": True}, "exclude_self must be False with"),
    ({"batch": ZEROS[:3]}, r"batch must have shape \[4\], got \[3\]"),
    ({"batch": ZEROS.float()}, "batch must be uint8, .* got float32"),
    ({"batch": ZEROS, "queries": torch.zeros(2, 3)}, "both be given or neither, got only batch"),
    ({"query_batch": ZEROS, "queries": torch.zeros(4, 3)}, "got only query_batch"),
    ({"batch": ZEROS, "query_batch": ZEROS}, "query_batch must be None without queries"),
    ({"batch": ZEROS, "query_batch": ZEROS, "queries": torch.zeros(2, 3)}, "query_batch must have"),
]


@pytest.mark.parametrize(
    ("search", "change", "message"),
    [
        *[(search, *case) for search in (radius_search, radius_knn) for case in BAD_FOR_BOTH],
        (radius_search, {"radius": math.inf}, "radius must be positive and finite"),
        (radius_search, {"sort": "near"}, 'sort must be None, "index" or "distance", got "near"'),
        (
            radius_search,
            {"index_dtype": torch.int16},
            "index_dtype must be int32 or int64, got int16",
        ),
        (radius_knn, {"keep": "last"}, 'keep must be "nearest" or "first", got "last"'),
        *[(radius_knn, {"k": k}, "k must be from 1 to 65536") for k in (0, -1, 2**40)],
    ],
)
def test_bad_input_is_named(device, search, change, message):
    arguments = {"points": torch.zeros(4, 3), "radius": 1.0} | change
    arguments = {name: v.to(device) if torch.is_tensor(v) else v for name, v in arguments.items()}
    with pytest.raises(RuntimeError, match=f"{search.__name__}: .*{message}"):
        search(**({"k": 2} if search is radius_knn else {}) | arguments)


def test_mixed_devices(cuda):
    points = torch.zeros(4, 3, device=cuda)
    with pytest.raises(
        RuntimeError, match="queries must be on the device of points, cuda:0, got cpu"
    ):
        radius_search(points, 1.0, points.cpu())
    with pytest.raises(
        RuntimeError, match="batch must be on the device of points, cpu, got cuda:0"
    ):
        radius_knn(points.cpu(), 1.0, 2, batch=ZEROS.to(cuda))


def test_unaligned_and_overlapping_tensors(device):
    memory = torch.rand(1000, device=device)
    points, queries = memory[1:601].view(200, 3), memory.as_strided((100, 3), (1, 2), 3)
    found = radius_search(points, 0.2, queries, return_distances=True, sort="index")
    assert_same(found, brute_force(points, 0.2, queries))
    cells = ops._hash_grid_build(points, 0.2, None)
    shifted = torch.cat([cells[:1], cells])[1:]
    options = (queries, None, None, "L2", True, False, True, False, "index", torch.int32)
    assert_same(ops._radius_search(points, 0.2, *options, shifted, 0.2), found)
    with pytest.raises(
        RuntimeError, match=r"cells must be int32 of shape \[\d+\] for these points"
    ):
        ops._radius_search(points, 0.2, *options, cells[1:], 0.2)


@pytest.mark.parametrize("radius", [5e-324, 1e-46, 1e-30, 2e19, 1e39, 1.7e308])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_extreme_radii_and_coordinates(device, dtype, radius):
    info = torch.finfo(dtype)
    values = [0, info.tiny * info.eps, info.tiny, info.tiny**0.5 / 3000, 1, info.max**0.5, info.max]
    axis = torch.tensor([*values, *(-value for value in values)], dtype=dtype)
    points = torch.cartesian_prod(axis, axis[::3], axis[::4]).to(device)
    for metric in ("L2", "L1", "Linf"):
        for inclusive in (True, False):
            options = {"metric": metric, "inclusive": inclusive, "sort": "distance"}
            found = radius_search(points, radius, return_distances=True, **options)
            assert_same(found, brute_force(points, radius, **options))


@pytest.mark.parametrize("damage", ["all", "some", "small numbers", "after the records"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_damaged_cells_give_some_result_or_an_error(device, dtype, damage):
    count = 600
    points = torch.rand(count, 3, device=device, dtype=dtype)
    batch = torch.zeros(count, dtype=torch.long, device=device)
    whole = ops._hash_grid_build(points, 0.2, batch)
    for _ in range(5):
        bound = count if damage == "small numbers" else 2**31
        noise = torch.randint(-bound // 2, bound, whole.shape, device=device).int()
        keep = torch.rand(whole.shape, device=device) < (0.9 if damage == "some" else 0)
        keep[: (count + 8) * (dtype.itemsize + 2)] |= damage == "after the records"
        cells = whole.where(keep, noise)
        for queries in ((None, batch, None), (points, batch, batch)):
            shared = (*queries, "L2", True, False)
            # Only the CPU's search of the points themselves checks the cells.
            may_refuse = device == "cpu" and queries[0] is None and damage != "after the records"
            with refusal_allowed(may_refuse):
                found = ops._radius_knn(points, 0.2, 40, *shared, "nearest", False, cells, 0.2)
                assert found[0].cpu().shape == (count, 40)
            for sort in (None, "distance"):
                with refusal_allowed(may_refuse):
                    options = (*shared, True, False, sort, torch.int32, cells, 0.2)
                    index, row_splits, _ = ops._radius_search(points, 0.2, *options)
                    assert row_splits.diff().ge(0).all() and row_splits[-1] == len(index)


@contextlib.contextmanager
def refusal_allowed(is_allowed):
    try:
        yield
    except RuntimeError as error:
        assert is_allowed and "cells must list each point once" in str(error)


def test_too_many_points_are_refused_before_they_are_copied(device):
    one = torch.zeros(1, 3, device=device)
    with pytest.raises(RuntimeError, match="points must have at most 1073741824 rows"):
        radius_search(one.half().expand(2**31, 3), 1.0)
    with pytest.raises(RuntimeError, match="queries must have at most 1073741824 rows"):
        radius_knn(one, 1.0, 1, one.expand(2**31, 3))


def test_a_result_too_large_to_hold_is_refused(device):
    points = torch.zeros(2_000_000, 1, device=device)
    with pytest.raises(torch.OutOfMemoryError, match=r"the result has \d+ pairs or more"):
        radius_search(points, 1.0, return_distances=True, index_dtype=torch.int64)
    with pytest.raises(torch.OutOfMemoryError, match="the result has 131072000000 pairs"):
        radius_knn(points, 1.0, 65536)


def test_running_out_of_device_memory(cuda):
    points = torch.zeros(250_000, 1, device=cuda)
    with pytest.raises(
        torch.OutOfMemoryError, match=r"no room for a result of shape \[62500000000\]"
    ):
        radius_search(points, 1.0, index_dtype=torch.int64)
    assert radius_search(points[:9], 1.0).row_splits[-1] == 81


def test_more_pairs_than_32_bits_can_number(cuda):
    if torch.cuda.mem_get_info()[0] < 30 << 30:
        pytest.skip("needs 30 GiB of free GPU memory")
    # One crowded spot, and then short rows that lie beyond 2^32.
    spot, sparse = 66_000, torch.rand(1000, 3, device=cuda)
    points = torch.cat([sparse.new_full((spot, 3), -5), sparse])
    index, row_splits, _ = radius_search(points, 0.2, sort="index")
    assert torch.equal(row_splits[: spot + 1].cpu(), torch.arange(spot + 1) * spot)
    for rows in index[: spot * spot].view(spot, spot).split(6000):
        assert (rows == torch.arange(spot, device=cuda, dtype=torch.int32)).all()
    rest = index[spot * spot :] - spot, row_splits[spot:] - spot * spot
    assert_same(rest, brute_force(sparse, 0.2)[:2])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("with_queries", [False, True])
@pytest.mark.caching_allocator
def test_a_search_takes_at_most_64_bytes_a_point(cuda, dtype, batched, with_queries):
    count = 2_000_000
    points = (torch.randn(count, 3, device=cuda) * 100).to(dtype)
    batch = torch.randint(4, (count,), device=cuda) if batched else None
    queries = {"queries": points, "query_batch": batch} if with_queries else {}
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    found = radius_search(
        points, 1.0, batch=batch, return_distances=True, sort="distance", **queries
    )
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 64 * count
    assert len(found.index) >= count
