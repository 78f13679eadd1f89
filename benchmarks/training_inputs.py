"""What the benchmarks of training steps share."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from .harness import load_cloud, tile
from .search_inputs import uniform_cloud

# Radii that hold about 32 points on average.
RADII = {"lidar_sweep": 0.12, "indoor_depth_frame": 0.017}


def clouds(size: int, device: str) -> Iterator[tuple[str, Tensor, float]]:
    """Names, finite points and radii: uniform in random order, and each scan that is present."""
    yield "uniform", *uniform_cloud(size, device)
    for name, radius in RADII.items():
        if (cloud := load_cloud(name)) is not None:
            # A sensor reports a missing return as NaN or as its own place.
            cloud = cloud[cloud.isfinite().all(dim=1) & cloud.any(dim=1)]
            yield name.split("_")[0], tile(cloud.to(device), size), radius


def training_step(forward: Callable[..., Tensor], *inputs: Tensor) -> Callable[[], tuple]:
    """A forward and a backward pass. The upstream gradient is made beforehand."""
    upstream = forward(*inputs).normal_(generator=torch.Generator(inputs[0].device).manual_seed(0))
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return lambda: torch.autograd.grad(forward(*leaves), leaves, upstream)


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
