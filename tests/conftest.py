import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

import spatial_hash  # noqa: F401  Registers the operators.
from support import BACKENDS, deterministic

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NO_GPU)])
def device(request):
    """Runs a test on each device. `-k cuda` selects the runs that need a GPU."""
    return request.param


@pytest.fixture(params=[pytest.param("cuda", marks=NO_GPU)])
def cuda(request):
    """For a test that means nothing without a GPU."""
    return request.param


@pytest.fixture(params=["usual", "deterministic"])
def algorithms(request):
    """Runs a test with and without `torch.use_deterministic_algorithms`."""
    with deterministic(request.param == "deterministic"):
        yield request.param


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def data():
    """The folder of reference data, which is not part of the repository."""
    folder = Path(os.environ.get("SPATIAL_HASH_DATA", Path(__file__).parents[2] / "shared/data"))
    if not folder.is_dir():
        pytest.skip("needs the reference data: set SPATIAL_HASH_DATA")
    return folder


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
