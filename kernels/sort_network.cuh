// Sorting by a team of threads, which is a warp or a block.

#pragma once

template <u32 THREADS>
DEVICE void wait_for_team() {
  if (THREADS == WARP_SIZE) __syncwarp();
  else __syncthreads();
}

// A bitonic network whose every step puts the lesser first, so it takes any length.
template <u32 THREADS, class Order>
DEVICE void sort_network(u32 length, Order put_in_order) {
  for (u32 half = 1; half < length; half *= 2) {
    for (u32 stride = half; stride > 0; stride /= 2) {
      wait_for_team<THREADS>();
      const u32 partner = stride == half ? 2 * half - 1 : stride;
      for (u32 pair = threadIdx.x % THREADS;; pair += THREADS) {
        const u32 low = pair + (pair & -stride), high = low ^ partner;
        if (low >= length) break;
        if (high < length) put_in_order(low, high);
      }
    }
  }
  wait_for_team<THREADS>();
}
