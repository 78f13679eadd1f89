// A bit for each position of a batch, and each set bit's rank among them.
//
// A position that takes the lead for its key toggles its bit, and whoever displaces it toggles that
// bit again. Toggles commute, so the bits left are those of the first occurrences.

#pragma once

// For a block to call before anyone toggles its tile, a multiple of 32 positions, in place of
// zeroing the whole ranking. Other blocks may toggle those bits once a barrier has followed.
template <u32 LENGTH>
DEVICE void clear_tile(const Ranking& ranking, u32 start) {
  const u32 word = start / 32 + threadIdx.x;
  if (threadIdx.x >= LENGTH / 32 || word >= ranking.word_count) return;
  if (word % RANK_BLOCK == 0) ranking.block_totals[word / RANK_BLOCK] = 0;
  // The exchange reads the word. Without this store, initcheck would report that, and hide real faults.
  *(volatile u32*)&ranking.words[2 * word] = 0;
  // Storing the answer waits until the exchange is done in L2, where the toggles are done too.
  // PTX's memory model would ask for a fence, but that empties L1 and slows a scan's insert by 7%.
  __shared__ volatile u32 answers[LENGTH / 32];
  answers[threadIdx.x] = atomicExch(&ranking.words[2 * word], 0);
}

// `bits` are those of the word that holds `position`.
DEVICE void toggle_word(const Ranking& ranking, u32 position, u32 bits) {
  atomicXor(&ranking.words[2 * (position / 32)], bits);
}

DEVICE void toggle(const Ranking& ranking, u32 position) {
  toggle_word(ranking, position, 1u << position % 32);
}

// A pass of its own, after all toggles. Returns true in one thread, whose `total` counts all bits.
DEVICE bool rank_bits(const Ranking& ranking, u32& total) {
  const u32 word = thread_id();
  const bool in_range = word < ranking.word_count;
  u32 in_block;
  const u32 before =
      block_exclusive_sum<u32>(in_range ? __popc(ranking.words[2 * word]) : 0, in_block);

  // Blocks start in order and publish before they wait, so the wait ends.
  volatile u32* const block_totals = ranking.block_totals;
  if (threadIdx.x == 0) block_totals[blockIdx.x] = in_block + 1;
  u32 share = 0, in_earlier_blocks;
  for (u32 block = threadIdx.x; block < blockIdx.x; block += RANK_BLOCK) {
    u32 published;
    do published = block_totals[block]; while (published == 0);
    share += published - 1;
  }
  block_exclusive_sum(share, in_earlier_blocks);

  if (in_range) ranking.words[2 * word + 1] = in_earlier_blocks + before;
  total = in_earlier_blocks + in_block;
  return blockIdx.x == gridDim.x - 1 && threadIdx.x == 0;
}

// A position, once the bits are ranked.
struct Ranked {
  bool is_set;
  // Among the set bits, if it is one.
  u32 rank;

  static DEVICE Ranked at(const Ranking& ranking, u32 position) {
    const uint2 word = ((const uint2*)ranking.words)[position / 32];
    const u32 up_to_own = word.x << (31 - position % 32);
    return {up_to_own >> 31 == 1, word.y + __popc(up_to_own) - 1};
  }
};
