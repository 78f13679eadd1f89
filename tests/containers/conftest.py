import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_compiler():
    """So that one test's graphs do not count toward another's limit on recompiling."""
    yield
    torch.compiler.reset()
