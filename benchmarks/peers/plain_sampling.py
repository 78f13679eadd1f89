"""Farthest point sampling as point networks ship it: a block for each cloud, a sample a step."""

import cupy
import torch

SOURCE = """
typedef unsigned long long u64;

__device__ u64 warp_max(u64 key) {
  for (int step = 16; step > 0; step /= 2) key = max(key, __shfl_xor_sync(~0u, key, step));
  return key;
}

extern "C" __global__ void sample(const float* points, float* distances, int* samples, int size,
                                  int count) {
  __shared__ u64 of_warps[2][32];
  points += 3ull * blockIdx.x * size, distances += blockIdx.x * size, samples += blockIdx.x * count;
  int last = 0;
  for (int done = 0; done < count; ++done) {
    if (threadIdx.x == 0) samples[done] = blockIdx.x * size + last;
    const float x = points[3 * last], y = points[3 * last + 1], z = points[3 * last + 2];
    u64 best = 0;
    for (int i = threadIdx.x; i < size; i += blockDim.x) {
      const float a = points[3 * i] - x, b = points[3 * i + 1] - y, c = points[3 * i + 2] - z;
      distances[i] = min(distances[i], a * a + (b * b + c * c));
      best = max(best, (u64)__float_as_uint(distances[i]) << 32 | ~(unsigned)i);
    }
    best = warp_max(best);
    if (threadIdx.x % 32 == 0) of_warps[done % 2][threadIdx.x / 32] = best;
    __syncthreads();
    last = ~(unsigned)warp_max(of_warps[done % 2][threadIdx.x % (blockDim.x / 32)]);
  }
}
"""
KERNEL = cupy.RawKernel(SOURCE, "sample", options=("--fmad=false",))


def sample(clouds: torch.Tensor, count: int) -> torch.Tensor:
    """Of finite float32 `[B, N, 3]`, on the default stream. Indices count through all clouds."""
    items, size, _ = clouds.shape
    distances = clouds.new_full((items, size), torch.inf)
    samples = clouds.new_empty(items, count, dtype=torch.int32)
    pointers = [cupy.uint64(tensor.data_ptr()) for tensor in (clouds, distances, samples)]
    threads = 1024 if size > 2048 else 512
    KERNEL((items,), (threads,), (*pointers, cupy.int32(size), cupy.int32(count)))
    return samples
