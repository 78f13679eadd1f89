// src/voxelize/election.rs explains the table. The including file sets COUNTS_POSITIONS.

#pragma once

#include "queue.cuh"
#include "ranking.cuh"
#include "voxelize/input.cuh"

constexpr u32 TILE = ROUNDS * THREADS;
// No cell, slot or voxel.
constexpr u32 NONE = ~0u;

// The best bid, and after it any count.
DEVICE u32* slot_at(const Election& election, u32 slot) {
  return election.slots + (COUNTS_POSITIONS ? 2 : 1) * (u64)slot;
}

// A bid is never zero, and is the higher the earlier its position.
DEVICE u32 bidder(const Election& election, u32 bid) {
  return election.count - (bid >> election.print_bits);
}

// Bids for a voxel's slot, which it returns. `leads` is whether no earlier position has bid so far.
template <class KeyAt>
DEVICE u32 bid_for_slot(const Election& election, KeyAt key_at, const Key& key, u32 position,
                        bool& leads) {
  const u64 hash = key.hash();
  const u32 print_mask = (1u << election.print_bits) - 1, slots = election.slot_count;
  const u32 bid = (election.count - position) << election.print_bits | ((u32)hash & print_mask);
  for (u32 slot = __umulhi(hash >> 32, slots);; slot = slot + 1 < slots ? slot + 1 : 0) {
    u32* const best = slot_at(election, slot);
    u32 rival = atomicCAS(best, 0, bid);
    if (rival != 0) {
      if ((rival ^ bid) & print_mask || !(key_at(bidder(election, rival)) == key)) continue;
      if (rival < bid) rival = atomicMax(best, bid);
      if (rival < bid) toggle(election.firsts, bidder(election, rival));
    }
    leads = rival < bid;
    return slot;
  }
}

// The voxels of one tile. A scan visits each many times in a tile, and only the first visit bids.
struct TileVoxels {
  Key keys[TILE];
  // A hash table. A cell is its voxel's first offset in the tile, and later its slot.
  u32 cells[2 * TILE], counts[2 * TILE];

  // Returns the cell of a position's voxel. `is_new` is true for one of the voxel's positions.
  DEVICE u32 enter(u32 offset, bool& is_new) {
    const Key key = keys[offset];
    for (u32 cell = __umulhi(key.short_hash(), 2 * TILE);; cell = (cell + 1) % (2 * TILE)) {
      const u32 rival = atomicCAS(&cells[cell], NONE, offset);
      is_new = rival == NONE;
      if (!is_new && !(keys[rival] == key)) continue;
      if (!is_new && offset < rival) atomicMin(&cells[cell], offset);
      if (COUNTS_POSITIONS) atomicAdd(&counts[cell], 1);
      return cell;
    }
  }
};

// Elects each voxel's first position in one tile, and writes every position's slot or NONE.
// `locate(position, key)` returns whether a position has a voxel, and if so gives its key.
template <class Locate>
DEVICE void elect(const Election& election, u32* slots, Locate locate) {
  __shared__ TileVoxels tile;
  __shared__ Queue<TILE> new_cells;
  __shared__ u32 leaders[TILE / 32];
  new_cells.clear();
  if (threadIdx.x < TILE / 32) leaders[threadIdx.x] = 0;
  const u32 start = blockIdx.x * TILE;
  u32 cells[ROUNDS];
  bool has_voxel[ROUNDS], is_new[ROUNDS] = {};
#pragma unroll
  for (u32 round = 0; round < ROUNDS; ++round) {
    const u32 offset = round * THREADS + threadIdx.x, position = start + offset;
    Key key;
    has_voxel[round] = locate(min(position, election.count - 1), key) && position < election.count;
    tile.keys[offset] = key;
    tile.cells[offset] = tile.cells[TILE + offset] = NONE;
    if (COUNTS_POSITIONS) tile.counts[offset] = tile.counts[TILE + offset] = 0;
  }
  __syncthreads();
#pragma unroll
  for (u32 round = 0; round < ROUNDS; ++round) {
    const u32 offset = round * THREADS + threadIdx.x;
    cells[round] = has_voxel[round] ? tile.enter(offset, is_new[round]) : NONE;
  }
  new_cells.push(is_new, [&](u32 round) { return cells[round]; });
  __syncthreads();

  await_previous_kernel();
  const auto key_at = [&](u32 position) {
    Key key;
    locate(position, key);
    return key;
  };
  for (u32 place = threadIdx.x; place < new_cells.length; place += THREADS) {
    const u32 cell = new_cells.items[place], offset = tile.cells[cell];
    bool leads;
    const u32 slot = bid_for_slot(election, key_at, tile.keys[offset], start + offset, leads);
    tile.cells[cell] = slot;
    if (COUNTS_POSITIONS) atomicAdd(slot_at(election, slot) + 1, tile.counts[cell]);
    if (leads) atomicOr(&leaders[offset / 32], 1u << offset % 32);
  }
  __syncthreads();

  if (threadIdx.x < TILE / 32 && leaders[threadIdx.x]) {
    toggle_word(election.firsts, start + 32 * threadIdx.x, leaders[threadIdx.x]);
  }
#pragma unroll
  for (u32 round = 0; round < ROUNDS; ++round) {
    const u32 position = start + round * THREADS + threadIdx.x, cell = cells[round];
    if (position < election.count) slots[position] = cell == NONE ? NONE : tile.cells[cell];
  }
}
