"""Helpers that tests of every structure use."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import spatial_hash

ROOT = Path(__file__).parents[1]
BACKENDS = ["flat", "slab"]

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)


def assert_same(results, expected):
    """That two sequences of tensors hold exactly the same numbers, on whatever device."""
    torch.testing.assert_close(
        list(results), list(expected), rtol=0, atol=0, check_device=False, check_dtype=False
    )


def assert_identical(results, expected):
    """As `assert_same`, and in the same dtypes on the same devices."""
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def run_python(*arguments, launcher=(), **environment):
    """Runs a new interpreter that imports this copy of the package, and returns its output."""
    path = [str(Path(spatial_hash.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    result = subprocess.run(
        [*launcher, sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, path)), **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_saved_script(model, inputs, folder):
    """Scripts and saves a model, and returns what it gives in a new process."""
    torch.jit.script(model).save(folder / "model.pt")
    torch.save(inputs, folder / "inputs.pt")
    program = """if True:
        import os, sys, torch, spatial_hash
        os.chdir(sys.argv[1])
        torch.save(torch.jit.load("model.pt")(*torch.load("inputs.pt")), "results.pt")"""
    run_python("-c", program, folder)
    return torch.load(folder / "results.pt")


def run_in_forked_worker(function):
    """What `function()` gives on two threads of a DataLoader worker."""
    loader = torch.utils.data.DataLoader(
        [0],
        batch_size=None,
        collate_fn=lambda _: function(),
        worker_init_fn=lambda _: torch.set_num_threads(2),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=60,
    )
    return next(iter(loader))


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def no_waiting():
    """Makes torch raise if the host waits for the GPU."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def deterministic(is_on=True):
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(is_on)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)
