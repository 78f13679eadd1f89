#pragma once

// The first step of a bucket sort, for a kernel of SORT_THREADS threads: stores `key_of(item)` for
// every item, and counts the digits of every pass.
template <class KeyOf>
DEVICE void write_keys(const SortKeys& sort, KeyOf key_of) {
  if (is_shut(sort.gate)) return;
  __shared__ u32 histograms[MAX_PASSES][SORT_THREADS];
  for (u32 pass = 0; pass < sort.passes; ++pass) histograms[pass][threadIdx.x] = 0;
  __syncthreads();

  const u32 digit_mask = (1u << sort.digit_bits) - 1;
  for (u32 item = thread_id(); item < sort.count; item += thread_count()) {
    const u32 key = key_of(item);
    sort.keys[item] = key;
#pragma unroll
    for (u32 pass = 0; pass < MAX_PASSES; ++pass) {
      if (pass == sort.passes) break;
      atomicAdd(&histograms[pass][key >> pass * sort.digit_bits & digit_mask], 1);
    }
  }
  __syncthreads();

  for (u32 pass = 0; pass < sort.passes; ++pass) {
    const u32 count = histograms[pass][threadIdx.x];
    if (count) atomicAdd(&sort.histograms[pass * SORT_THREADS + threadIdx.x], count);
  }
}
