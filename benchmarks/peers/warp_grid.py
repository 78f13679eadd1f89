"""Neighbour lists from NVIDIA Warp's `HashGrid`, by the kernels that its users have to write."""

import torch
import warp as wp

K = 32
Indices = wp.types.vector(K, wp.int32)
Squares = wp.types.vector(K, wp.float32)

wp.config.quiet = True
wp.set_module_options({"enable_backward": False, "max_unroll": K})


@wp.kernel
def count(grid: wp.uint64, points: wp.array(dtype=wp.vec3), r: float, counts: wp.array(dtype=int)):
    i = wp.hash_grid_point_id(grid, wp.tid())
    centre = points[i]
    found = int(0)  # noqa: RUF046, UP018  Warp's way to declare a variable.
    for j in wp.hash_grid_query(grid, centre, r):
        if wp.length_sq(points[j] - centre) <= r * r:
            found += 1
    counts[i + 1] = found


@wp.kernel
def fill(
    grid: wp.uint64,
    points: wp.array(dtype=wp.vec3),
    r: float,
    splits: wp.array(dtype=int),
    index: wp.array(dtype=int),
    distances: wp.array(dtype=float),
):
    i = wp.hash_grid_point_id(grid, wp.tid())
    centre = points[i]
    cursor = splits[i]
    for j in wp.hash_grid_query(grid, centre, r):
        square = wp.length_sq(points[j] - centre)
        if square <= r * r:
            index[cursor] = j
            if distances.shape[0] > 0:
                distances[cursor] = wp.sqrt(square)
            cursor += 1


@wp.kernel
def nearest(
    grid: wp.uint64,
    points: wp.array(dtype=wp.vec3),
    r: float,
    index: wp.array(dtype=Indices),
    distances: wp.array(dtype=Squares),
):
    i = wp.hash_grid_point_id(grid, wp.tid())
    centre = points[i]
    best, squares = Indices(-1), Squares(wp.inf)
    for j in wp.hash_grid_query(grid, centre, r):
        square = wp.length_sq(points[j] - centre)
        if square <= r * r and square < squares[K - 1]:
            # Unrolled, so that the row stays in registers. Indexing it at run time is far slower.
            moving = j
            for place in range(K):
                held, held_square = best[place], squares[place]
                swaps = square < held_square
                best[place] = wp.select(swaps, held, moving)
                squares[place] = wp.min(square, held_square)
                moving = wp.select(swaps, moving, held)
                square = wp.max(square, held_square)
    for place in range(K):
        squares[place] = wp.sqrt(squares[place])
    index[i] = best
    distances[i] = squares


class WarpSearch:
    """Builds and searches on each call, in a grid that was allocated beforehand."""

    def __init__(self, points: torch.Tensor, radius: float, dims: tuple[int, int, int]) -> None:
        wp.init()
        wp.set_stream(wp.stream_from_torch(torch.cuda.current_stream()), "cuda")
        self.size, self.radius = len(points), radius
        self.points = wp.from_torch(points, dtype=wp.vec3)
        self.grid = wp.HashGrid(*dims, device="cuda")

    def launch(self, kernel: wp.Kernel, *arrays: torch.Tensor, dtypes=(None,) * 3) -> None:
        views = [
            wp.from_torch(a, t, return_ctype=True) for a, t in zip(arrays, dtypes, strict=False)
        ]
        wp.launch(
            kernel, self.size, [self.grid.id, self.points, self.radius, *views], device="cuda"
        )

    def lists(self, with_distances: bool = False) -> torch.Tensor:
        self.grid.build(self.points, self.radius)
        splits = torch.zeros(self.size + 1, dtype=torch.int32, device="cuda")
        self.launch(count, splits)
        splits = splits.cumsum(0, dtype=torch.int32)
        index = splits.new_empty(splits[-1].item())
        self.launch(fill, splits, index, torch.empty(len(index) * with_distances, device="cuda"))
        return index

    def nearest(self) -> torch.Tensor:
        self.grid.build(self.points, self.radius)
        distances = torch.empty(self.size, K, device="cuda")
        index = torch.empty_like(distances, dtype=torch.int32)
        self.launch(nearest, index, distances, dtypes=(Indices, Squares))
        return index


def candidate_dims(points: torch.Tensor, radius: float) -> set[tuple[int, int, int]]:
    """Warp's customary size, and the scene's own, shrunk to at most 16 buckets a point."""
    dims = ((points.amax(0) - points.amin(0)) / radius + 2).long().clamp(min=4).tolist()
    while dims[0] * dims[1] * dims[2] > 16 * len(points):
        dims[dims.index(max(dims))] = max(dims) * 3 // 4
    return {(128, 128, 128), tuple(dims)}
