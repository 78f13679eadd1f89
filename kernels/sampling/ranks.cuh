// The order of a large item's samples, and the keys that sort them into it.

#pragma once

#include "bucket_sort/keys.cuh"
#include "sampling/farthest.cuh"

// Samples come by falling rank, and then by index. A pick's rank is one more than the bits of its
// distance.
using Rank = Pick<REAL_BITS == 32, u32, u64>::Type;
constexpr Rank NOT_FINITE = 0, UNPICKED = 1, FIRST_SAMPLE = ~(Rank)0;

KERNEL(SORT_THREADS) write_sampling_keys(Keys job) {
  write_keys(job.sort, [&](u32 place) {
    const u32 index = job.earlier ? job.earlier[place] : place;
    if (job.word == ITEM) return (u32)min((u64)job.batch[index], (u64)job.items - 1);
    return ~(u32)(((const Rank*)job.ranks)[index] >> (job.word == RANK_LOW ? 0 : REAL_BITS - 32));
  });
}
