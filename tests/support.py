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


def run_python(*arguments, **environment):
    """Runs a new interpreter that imports this copy of the package, and returns its output."""
    path = [str(Path(spatial_hash.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, path)), **environment},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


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
