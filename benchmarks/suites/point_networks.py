"""The point networks' drop-ins, beside what torch's own operators make of the same jobs."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from spatial_hash.compat.pytorch3d import chamfer_distance
from spatial_hash.compat.torch_cluster import knn_graph

from ..harness import Row, load_cloud, median_ms

CLOUDS = 32


def by_cdist(x: Tensor, y: Tensor) -> tuple[Tensor, None]:
    distances = torch.cdist(x, y)
    return sum(distances.min(axis).values.square().mean() for axis in (1, 2)), None


def step(loss_of, x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
    loss, _ = loss_of(x, y)
    return loss, *torch.autograd.grad(loss, (x, y))


def nearest_by_cdist(clouds: Tensor, k: int) -> Tensor:
    return torch.cdist(clouds, clouds).topk(k, largest=False).indices


def run(device: str, sizes: list[int] | None) -> Iterator[Row]:
    scan = load_cloud("object_milk_carton")
    for size in sizes or ([2048, 8192] if device == "cuda" else [1024]):
        pairs = {"uniform": torch.rand(2, CLOUDS, size, 3)}
        if scan is not None:
            # Centred, or the matrix product of `cdist` would lose most digits.
            pairs["object_milk_carton"] = (scan - scan.mean(0))[
                torch.randint(len(scan), (2, CLOUDS, size))
            ]
        for name, clouds in pairs.items():
            given = [each.to(device).requires_grad_() for each in clouds]
            ours, theirs = (partial(step, it, *given) for it in (chamfer_distance, by_cdist))
            torch.testing.assert_close(ours()[0], theirs()[0], rtol=0.01, atol=0)
            case = f"chamfer_distance, both passes, {name}"
            yield Row(case, size, median_ms(ours, device), "cdist", median_ms(theirs, device))
    for size in sizes or [2048 if device == "cuda" else 1024]:
        batch = torch.arange(CLOUDS * size, device=device) // size
        for width in (3, 64):
            clouds = torch.randn(CLOUDS, size, width, device=device)
            ours = partial(knn_graph, clouds.flatten(0, 1), 20, batch, loop=True)
            theirs = partial(nearest_by_cdist, clouds, 20)
            assert (ours()[0] % size == theirs().flatten()).float().mean() > 0.99
            case = f"knn_graph, k = 20, {width} columns"
            yield Row(
                case, size, median_ms(ours, device), "cdist + topk", median_ms(theirs, device)
            )
