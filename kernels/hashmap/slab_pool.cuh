// The slab allocator: a bit for each slab of the pool, in memory blocks of 1,024 whose bitmap a
// warp reads in one access. src/hashmap/cpu/slab_pool.rs is the same allocator.

#pragma once

#include "hashmap/election.cuh"

struct Pool {
  const Job& job;
  // The memory block that this warp allocates from until it is full.
  u32 resident;

  DEVICE explicit Pool(const Job& job)
      : job(job), resident(__umulhi(warp_number() * MIX_FINGERPRINT, block_count())) {}

  static DEVICE bool holds(const Job& job, u32 slab) {
    return slab - job.bucket_count < job.pool_size;
  }

  // The slab must be all zeros.
  static DEVICE void free(const Job& job, u32 slab) {
    const u32 index = slab - job.bucket_count;
    atomicAnd(&job.extra[index / 32], ~(1u << index % 32));
  }

  // Sees that `link`, a full slab's last word, is no longer 0, unless every slab is in a chain.
  // The whole warp calls it with one link.
  //
  // A search that finds no free bit proves nothing while another warp holds a slab that it may yet
  // free, so it is then repeated. Each repeat follows another warp's progress.
  DEVICE void extend(u32* link) {
    Control* const shared = control(job);
    while (!__any_sync(FULL_WARP, read_latest(link) || read_latest(&shared->full))) {
      const u32 ended = read_latest(&shared->attempts_ended);
      __threadfence();
      __syncwarp();
      if (try_free_bit(link)) continue;
      __threadfence();
      if (lane_id() == 0 && read_latest(&shared->attempts_begun) == ended) shared->full = 1;
      __syncwarp();
    }
    __threadfence();
  }

 private:
  static DEVICE u32 warp_number() { return thread_id() / WARP_SIZE; }

  DEVICE u32 block_count() const {
    constexpr u32 BLOCK_SLABS = 32 * BLOCK_BITMAP_WORDS;
    return (job.pool_size + BLOCK_SLABS - 1) / BLOCK_SLABS;
  }

  // Makes one attempt on the first block that has a free slab. Returns false if none has.
  DEVICE bool try_free_bit(u32* link) {
    for (u32 visited = 0; visited < block_count(); ++visited) {
      const u32 word = resident * BLOCK_BITMAP_WORDS + lane_id();
      const u32 seen = read_latest(&job.extra[word]);
      const u32 has_room = __ballot_sync(FULL_WARP, ~seen && first_free(word, seen) < job.pool_size);
      if (has_room) {
        // Warps that share a block start at different words.
        const u32 turn = warp_number() % WARP_SIZE;
        const u32 chosen = (turn + __ffs(__funnelshift_r(has_room, has_room, turn)) - 1) % WARP_SIZE;
        if (lane_id() == chosen) attempt(link, word, seen);
        __syncwarp();
        return true;
      }
      resident = resident + 1 == block_count() ? 0 : resident + 1;
    }
    return false;
  }

  static DEVICE u32 first_free(u32 word, u32 bits) { return 32 * word + __ffs(~bits) - 1; }

  // It lasts from just before a bit is taken until its slab is linked or freed again.
  DEVICE void attempt(u32* link, u32 word, u32 seen) const {
    const u32 index = first_free(word, seen), slab = job.bucket_count + index;
    atomicAdd(&control(job)->attempts_begun, 1);
    __threadfence();
    if (atomicCAS(&job.extra[word], seen, seen | 1u << index % 32) == seen) {
      if (atomicCAS(link, 0, slab) != 0) free(job, slab);
    }
    __threadfence();
    atomicAdd(&control(job)->attempts_ended, 1);
  }
};
