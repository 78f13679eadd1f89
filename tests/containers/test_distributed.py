"""Launches the ranks. The cases themselves are in rank_cases.py."""

import os
import socket
from pathlib import Path

import pytest
import torch

import spatial_hash
from containers.rank_cases import CASES
from spatial_hash.containers.sharded import partition_of
from support import ROOT, run_python

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def launch(folder, backend, device, count):
    """For each rank, the cases that it passed, as "name group_size"."""
    path = os.pathsep.join([str(Path(spatial_hash.__file__).parents[1]), str(ROOT / "tests")])
    script = "-m", "containers.rank_cases"
    run_python(*script, folder, backend, device, count, PYTHONPATH=path, **LOOPBACK)
    return [(folder / f"passed.{rank}").read_text().splitlines() for rank in range(count)]


def test_every_case_on_four_two_and_one_ranks(tmp_path):
    passed = launch(tmp_path, "gloo", "cpu", 4)
    for count in (4, 2, 1):
        for rank in range(count):
            assert {f"{case.__name__} {count}" for case in CASES} <= set(passed[rank])
    assert [cases[-1] for cases in passed[:3]] == ["a_dead_rank_fails_the_others 4"] * 3


# NCCL allows one rank for each GPU.
@pytest.mark.parametrize(("transport", "count"), [("nccl", 1), ("gloo", 2)])
def test_every_case_on_a_gpu(tmp_path, cuda, transport, count):
    for cases in launch(tmp_path, transport, cuda, count):
        assert {f"{case.__name__} {count}" for case in CASES} <= set(cases)


def test_the_example_runs_under_torchrun(tmp_path, device):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    picture, count = tmp_path / "map.png", 2 if device == "cpu" else 1
    output = run_python(
        *("-m", "torch.distributed.run", "--nproc-per-node", count),
        *("--master-addr", "127.0.0.1", "--local-addr", "127.0.0.1", "--master-port", port),
        *(ROOT / "examples/sharded_map.py", "--size", 16, "--frames", 40, "--out", picture),
        **LOOPBACK,
    )
    assert "256 voxels" in output
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_partitions_are_those_of_stored_checkpoints(device):
    def expected(key):
        mixed = 0
        for element in key:
            mixed = ((mixed + element) * 0x2545F4914F6CDD1D + 2**63) % 2**64 - 2**63
            mixed ^= mixed >> 31
        return mixed * 0x5851F42D4C957F2D % 2**64 >> 54

    keys = [[0, 0, 1], [1, 2, 3], [-1, -2, -3], [2**63 - 1, -(2**63), 7]]
    assert partition_of(torch.tensor(keys, device=device)).tolist() == list(map(expected, keys))


@pytest.mark.parametrize("stride", [1, 1024, 1 << 20])
def test_lattices_spread_evenly_over_ranks(stride):
    axis = torch.arange(-32, 32) * stride
    for keys in (torch.cartesian_prod(axis, axis, axis), torch.arange(1 << 18)[:, None] * stride):
        counts = (partition_of(keys) % 8).bincount()
        assert counts.max() < 1.05 * counts.min()
