"""NVRTC needs no GPU, so every machine can compile every kernel."""

import pytest
import torch

from spatial_hash._library import native


@pytest.mark.skipif(torch.version.cuda is None, reason="a CPU-only torch brings no NVRTC")
@pytest.mark.parametrize("architecture", [75, 90])
@pytest.mark.parametrize("program", native.cuda_programs())
def test_program_compiles(program, architecture):
    images = native.compile_cuda_program(program, architecture)
    assert images
    assert all(image.startswith(b"\x7fELF") for image in images)
