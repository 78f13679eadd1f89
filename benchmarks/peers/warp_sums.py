"""Sums over neighbours as one kernel of NVIDIA Warp, and their gradients from its tape."""

import torch
import warp as wp

wp.config.quiet = True
Points = wp.array(dtype=wp.vec3)


@wp.kernel
def sph(grid: wp.uint64, points: Points, r: float, sums: wp.array(dtype=float)):
    i = wp.hash_grid_point_id(grid, wp.tid())
    centre = points[i]
    total = float(0)  # Warp's way to declare a variable.
    for j in wp.hash_grid_query(grid, centre, r):
        rest = r * r - wp.length_sq(points[j] - centre)
        if rest >= 0.0 and j != i:
            total += rest * rest * rest
    sums[i] = total


@wp.kernel
def lennard_jones(grid: wp.uint64, points: Points, r: float, sums: Points):
    i = wp.hash_grid_point_id(grid, wp.tid())
    centre = points[i]
    total = wp.vec3()
    for j in wp.hash_grid_query(grid, centre, r):
        offset = points[j] - centre
        square = wp.length_sq(offset)
        if square <= r * r and j != i:
            inverse = 1.0 / square
            sixth = inverse * inverse * inverse
            total += (24.0 * inverse * sixth * (1.0 - 2.0 * sixth)) * offset
    sums[i] = total


class WarpSum:
    """Builds and sums on each call, in a grid and arrays that were allocated beforehand."""

    def __init__(self, name: str, points: torch.Tensor, radius: float, dims: tuple[int, int, int]):
        wp.init()
        self.device = str(points.device)
        if points.is_cuda:
            wp.set_stream(wp.stream_from_torch(torch.cuda.current_stream()), self.device)
        self.kernel, self.dtype = (sph, wp.float32) if name == "SPH" else (lennard_jones, wp.vec3)
        self.points = wp.from_torch(points.detach().clone(), wp.vec3, requires_grad=True)
        self.sums = wp.zeros(len(points), self.dtype, self.device, requires_grad=True)
        self.grid, self.radius = wp.HashGrid(*dims, device=self.device), radius

    def forward(self) -> torch.Tensor:
        self.grid.build(self.points, self.radius)
        self._launch()
        return wp.to_torch(self.sums, requires_grad=False)

    def step(self, upstream: torch.Tensor) -> torch.Tensor:
        self.grid.build(self.points, self.radius)
        with wp.Tape() as tape:
            self._launch()
        self.points.grad.zero_()
        tape.backward(grads={self.sums: wp.from_torch(upstream, self.dtype)})
        return wp.to_torch(self.points.grad)

    def _launch(self) -> None:
        inputs = [self.grid.id, self.points, self.radius]
        wp.launch(self.kernel, len(self.points), inputs, [self.sums], device=self.device)
