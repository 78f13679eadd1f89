"""Running out of host memory raises torch's error, aborts nothing and leaves each map whole.

The calls run in a process of their own, with ever more address space until they succeed.
"""

import contextlib
import math
import re
import resource
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import spatial_hash
from spatial_hash.compat import torch_cluster
from support import BACKENDS, run_python

ops = torch.ops.spatial_hash

COUNT = 400_000
STEP = 700_000
CGROUPS = Path("/proc/self/cgroup")


@contextlib.contextmanager
def room_for(more_bytes):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + more_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def when_it_fits(call, check_after_failure=lambda: None):
    for failures in range(1000):
        try:
            with room_for(STEP * (failures + 1)):
                result = call()
        except RuntimeError as error:
            message = str(error)
        else:
            assert failures > 0, "the call never ran short"
            return result
        assert "can't allocate memory" in message or "out of memory" in message, message
        assert "internal error" not in message, message
        check_after_failure()
    raise AssertionError("the call never fitted")


def map_operators():
    keys = torch.arange(3 * COUNT, dtype=torch.int32).view(3, COUNT).T
    for backend in BACKENDS:
        state = ops.hashmap_create(COUNT, 3, torch.int32, torch.device("cpu"), backend)
        tensors = [*state, values := torch.zeros(COUNT, 3, dtype=torch.int32)]
        ops.hashmap_insert(*state, keys[:100], values, keys[:100])

        def change(call, *arguments, tensors=tensors):
            before = [tensor.clone() for tensor in tensors]

            def check_unchanged():
                assert all(map(torch.equal, tensors, before))

            return when_it_fits(lambda: call(*tensors[:2], *arguments), check_unchanged)

        change(ops.hashmap_insert, keys, values, keys)
        assert torch.equal(values, keys) and torch.equal(state[1], keys)
        assert change(ops.hashmap_erase, keys[COUNT // 2 :]).all()
        rows, _ = change(ops.hashmap_find, keys)
        assert torch.equal(rows, torch.arange(COUNT).where(torch.arange(COUNT) < COUNT // 2, -1))
        ops.hashmap_check(*change(ops.hashmap_reserve, 2 * COUNT))


def growing_map():
    keys = torch.arange(COUNT)[:, None]
    map_ = spatial_hash.HashMap(100, torch.int64, 1, [torch.int64, torch.float64], [(1,), (1,)])
    old, new = [keys, keys.double()], [-keys, -keys.double()]
    map_.insert(keys[:100], [values[:100] for values in old])

    def check_holds(count, expected):
        ops.hashmap_check(map_.key_index.table, map_.key_tensor())
        assert len(map_) == count
        assert all(len(buffer) == map_.capacity() for buffer in map_.value_tensors())
        for found, values in zip(map_.lookup(keys[:count]), expected, strict=True):
            assert torch.equal(found, values[:count])

    when_it_fits(lambda: map_.insert(keys, old), lambda: check_holds(100, old))
    when_it_fits(lambda: map_.assign(keys, new), lambda: check_holds(COUNT, old))
    when_it_fits(lambda: map_.reserve(2 * COUNT), lambda: check_holds(COUNT, new))
    check_holds(COUNT, new)


def check_same_when_it_fits(calls):
    for call in calls:
        assert all(map(torch.equal, when_it_fits(call), call()))


def searches():
    points, crowd = torch.rand(COUNT // 4, 3), torch.zeros(COUNT, 3)
    # So many batch items that the host's lists of their splits are large too.
    splits = torch.arange(COUNT + 1)
    table = ops.build_spatial_hash_table(crowd, 1.0, splits, 1.0)
    check_same_when_it_fits(
        [
            lambda: spatial_hash.radius_search(points, 0.01, return_distances=True),
            lambda: spatial_hash.radius_knn(points, 0.01, 4),
            lambda: spatial_hash.radius_search(crowd, 1.0, crowd[:2], sort="distance"),
            lambda: spatial_hash.radius_knn(crowd, 1.0, 4, crowd[:2]),
            lambda: ops.build_spatial_hash_table(crowd, 1.0, splits, 1.0),
            lambda: ops.fixed_radius_search(
                crowd, crowd, 1.0, splits, splits, table[2], *table[:2]
            ),
        ]
    )


def jobs():
    points, crowd = torch.rand(COUNT // 4, 3), torch.zeros(COUNT, 3)
    check_same_when_it_fits(
        [
            lambda: spatial_hash.voxelize(points, 0.01, features=points),
            lambda: spatial_hash.neighbor_list(points, 0.015, torch.eye(3)),
            lambda: spatial_hash.neighbor_matrix(points[::4], 0.015, 2, torch.eye(3)),
            lambda: [spatial_hash.radius_count(points, 0.015)],
            lambda: [spatial_hash.dbscan(points, 0.015, 3)],
            lambda: [spatial_hash.farthest_points(points, 100)],
            lambda: torch_cluster.radius_graph(points, 0.02),
            lambda: torch_cluster.radius(crowd, crowd[:2], 1.0, max_num_neighbors=COUNT),
        ]
    )


def too_many_pairs():
    """A refusal takes no memory for the pairs, and begins only past the limit."""
    crowd = torch.zeros(10**6, 3, dtype=torch.float64)

    def error_of(call, count):
        with pytest.raises(torch.OutOfMemoryError) as raised, room_for(300 * len(crowd)):
            call(crowd[:count], 1.0)
        return str(raised.value)

    for call in [
        partial(spatial_hash.radius_search, return_distances=True, index_dtype=torch.int64),
        spatial_hash.neighbor_list,
        partial(torch_cluster.radius_graph, max_num_neighbors=len(crowd)),
    ]:
        most = re.search(r"pairs or more, and at most (\d+)", error_of(call, len(crowd)))[1]
        # These are within the limit, so only their allocation fails.
        assert "allocate" in error_of(call, math.isqrt(int(most)))


CASES = [map_operators, growing_map, searches, jobs, too_many_pairs]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on address space")
@pytest.mark.parametrize("case", [case.__name__ for case in CASES])
def test_running_out_of_memory(case):
    # With these, glibc returns each large block at once and reserves nothing for threads.
    malloc = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_ARENA_MAX": "1"}
    # Rust's backtraces, off by default, need memory of their own.
    assert run_python(__file__, case, RUST_BACKTRACE="0", **malloc) == "survived\n"


def test_the_error_has_torchs_type():
    keys = torch.zeros(1, dtype=torch.int32)
    state = ops.hashmap_create(4, 1, torch.int32, torch.device("cpu"))
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (min(2**42, limits[0] % 2**64), limits[1]))
    try:
        with pytest.raises(torch.OutOfMemoryError, match="hashmap_find_neighbors"):
            ops.hashmap_find_neighbors(*state, keys.expand(2**22), keys.expand(2**22))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.parametrize(
    "call",
    [
        spatial_hash.radius_search,
        spatial_hash.neighbor_list,
        partial(torch_cluster.radius_graph, max_num_neighbors=None),
    ],
    ids=["radius_search", "neighbor_list", "radius_graph"],
)
def test_the_cpu_refuses_far_too_many_pairs_without_counting_them(call):
    with pytest.raises(torch.OutOfMemoryError, match="by a sample of the queries"):
        call(torch.zeros(10**6, 3), 1.0)


def in_a_container():
    """The mock's files leave 100 MB, half of which is cached files."""
    spot = torch.zeros(4000, 3)
    assert len(spatial_hash.radius_search(spot, 1.0).index) == 4000**2
    for call in [
        lambda: spatial_hash.radius_search(spot, 1.0, return_distances=True),
        lambda: spatial_hash.radius_knn(spot, 1.0, 4000),
        lambda: spatial_hash.neighbor_list(spot, 1.0),
        lambda: spatial_hash.neighbor_matrix(spot, 1.0, 4000),
        lambda: torch_cluster.radius_graph(spot, 1.0, max_num_neighbors=4000),
        lambda: spatial_hash.HashSet(10**7, torch.int32, 3),
    ]:
        with pytest.raises(torch.OutOfMemoryError, match="cgroup has room for 100000000"):
            call()


MOCK_CGROUPS = {
    "version 1": """mkdir memory && cd memory && echo 1000000000 > memory.limit_in_bytes
        echo 950000000 > memory.usage_in_bytes
        echo total_inactive_file 50000000 > memory.stat""",
    "version 2": """echo 1000000000 > memory.max && echo 950000000 > memory.current
        echo inactive_file 50000000 > memory.stat""",
}


@pytest.mark.parametrize("version", MOCK_CGROUPS)
def test_a_containers_limit_raises(version):
    private_mounts = ["unshare", "--user", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private_mounts, "true"]).returncode != 0:
        pytest.skip("needs a mount namespace, to put mock files in place of the cgroup's")
    if {"version 1": ":memory:", "version 2": "0::"}[version] not in CGROUPS.read_text():
        pytest.skip(f"this process is in no cgroup of {version}")
    mock = f"mount -t tmpfs mock /sys/fs/cgroup && cd /sys/fs/cgroup && {MOCK_CGROUPS[version]}"
    launcher = [*private_mounts, "sh", "-ec", f'({mock}); exec "$@"', "sh"]
    assert run_python(__file__, "in_a_container", launcher=launcher) == "survived\n"


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(2)
    # OpenMP ends the process if it cannot start torch's own threads, so they start here.
    torch.ones(COUNT).sum()
    globals()[sys.argv[1]]()
    print("survived")
