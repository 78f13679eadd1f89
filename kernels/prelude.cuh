// Comes first in every program, since NVRTC has no standard headers.

using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;
using u128 = unsigned __int128;
using f32 = float;
using f64 = double;

#define DEVICE __device__ __forceinline__
// A kernel that is launched in blocks of `threads`.
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)

template <class T, int N>
struct Array {
  T items[N];
  DEVICE T& operator[](int i) { return items[i]; }
  DEVICE const T& operator[](int i) const { return items[i]; }
};

template <bool FIRST, class A, class B>
struct Pick {
  using Type = A;
};
template <class A, class B>
struct Pick<false, A, B> {
  using Type = B;
};

constexpr u32 WARP_SIZE = 32;
constexpr u32 FULL_WARP = 0xffffffffu;

// Whether a multiprocessor has 228 KiB of it. Most others have under half of that.
constexpr bool HAS_MUCH_SHARED_MEMORY = __CUDA_ARCH__ == 900 || __CUDA_ARCH__ / 100 == 10;

DEVICE u32 lane_id() { return threadIdx.x % WARP_SIZE; }
DEVICE u32 lanes_below() { return (1u << lane_id()) - 1; }
DEVICE u64 thread_id() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }
DEVICE u64 thread_count() { return (u64)gridDim.x * blockDim.x; }

DEVICE void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// The two sides of `Kernels::launch_early`. What the previous kernel wrote is visible after the
// wait, though not to `__ldg`, whose memory must not change while its kernel exists.
DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// See src/cuda/gate.rs.
template <class Gate>
DEVICE bool is_shut(Gate gate) {
  return gate.word && !*gate.word;
}

template <class T>
DEVICE T warp_inclusive_sum(T value) {
#pragma unroll
  for (u32 distance = 1; distance < WARP_SIZE; distance *= 2) {
    const T below = __shfl_up_sync(FULL_WARP, value, distance);
    if (lane_id() >= distance) value += below;
  }
  return value;
}

// The sum of `value` over the block's earlier threads; `total` is the sum over all of them.
// Every thread of the block must call it.
template <class T>
DEVICE T block_exclusive_sum(T value, T& total) {
  __shared__ T warp_totals[WARP_SIZE];
  const u32 warp = threadIdx.x / WARP_SIZE;
  const T inclusive = warp_inclusive_sum(value);
  if (lane_id() == WARP_SIZE - 1) warp_totals[warp] = inclusive;
  __syncthreads();
  const T own = lane_id() < blockDim.x / WARP_SIZE ? warp_totals[lane_id()] : T(0);
  __syncthreads();  // A later call writes `warp_totals` again.
  const T running = warp_inclusive_sum(own);
  total = __shfl_sync(FULL_WARP, running, WARP_SIZE - 1);
  return __shfl_sync(FULL_WARP, running - own, warp) + inclusive - value;
}

// A device-side assertion, as torch's kernels make: it prints the message, and the next call that
// waits for the device raises.
extern "C" __device__ void __assertfail(const char*, const char*, u32, const char*, size_t);
DEVICE void fail(const char* message) { __assertfail(message, "spatial_hash", 0, "", 1); }
