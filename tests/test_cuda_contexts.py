"""A call runs in the context that its thread has."""

import pytest
import torch

from support import run_python

IN_GREEN_CONTEXTS = """
import ctypes, torch, spatial_hash
from torch.cuda.green_contexts import GreenContext

def current():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value

def pairs():
    return spatial_hash.radius_search(line, 1.5).row_splits[-1].item()

line = torch.arange(100.0, device="cuda")[:, None]
# The kernels load in the first, and outlive it.
for _ in range(2):
    green = GreenContext.create(16, 0)
    green.set_context()
    before = current()
    assert pairs() == 298 and current() == before
    green.pop_context()
print(pairs())
"""


def test_a_green_context_stays_current(cuda):
    if not getattr(torch.cuda.green_contexts, "SUPPORTED", True):
        pytest.skip("this torch has no green contexts")
    assert run_python("-c", IN_GREEN_CONTEXTS) == "298\n"
