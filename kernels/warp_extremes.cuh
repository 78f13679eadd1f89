// Reductions over a whole warp, whose result every lane gets. They pass over a NaN.

#pragma once

template <class T, class Combine>
DEVICE T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (u32 distance = 1; distance < WARP_SIZE; distance *= 2) {
    value = combine(value, __shfl_xor_sync(FULL_WARP, value, distance));
  }
  return value;
}

template <class T>
DEVICE T warp_least(T value) {
  return warp_reduce(value, [](T a, T b) { return min(a, b); });
}

template <class T>
DEVICE T warp_greatest(T value) {
  return warp_reduce(value, [](T a, T b) { return max(a, b); });
}

#if __CUDA_ARCH__ >= 800
DEVICE u32 warp_least(u32 value) { return __reduce_min_sync(FULL_WARP, value); }
DEVICE u32 warp_greatest(u32 value) { return __reduce_max_sync(FULL_WARP, value); }
DEVICE i32 warp_greatest(i32 value) { return __reduce_max_sync(FULL_WARP, value); }
DEVICE u32 warp_union(u32 bits) { return __reduce_or_sync(FULL_WARP, bits); }
#else
DEVICE u32 warp_union(u32 bits) {
  return warp_reduce(bits, [](u32 a, u32 b) { return a | b; });
}
#endif

DEVICE i64 warp_greatest(i64 value) {
  const i32 high = warp_greatest((i32)(value >> 32));
  return (i64)((u64)high << 32 | warp_greatest(value >> 32 == high ? (u32)value : 0u));
}
