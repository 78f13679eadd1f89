// src/voxelize/assign/cuda.rs explains the table.

#include "points.cuh"
#include "queue.cuh"
#include "ranking.cuh"

constexpr u32 TILE = ROUNDS * THREADS;
// No cell, slot or voxel.
constexpr u32 NONE = ~0u;

// Parts that the cloud lacks are zero.
struct alignas(16) Key {
  i32 axes[3], item;

  DEVICE bool operator==(const Key& other) const {
    return (axes[0] == other.axes[0]) & (axes[1] == other.axes[1]) & (axes[2] == other.axes[2]) &
           (item == other.item);
  }

  // Enough for the few keys of a tile, and far fewer instructions.
  DEVICE u32 short_hash() const {
    return axes[0] * 0x9e3779b1u + axes[1] * 0x85ebca6bu + axes[2] * 0xc2b2ae35u + item * 0x27d4eb2fu;
  }

  DEVICE u64 hash() const {
    const auto mix = [](u64 hash, u32 low, u32 high) {
      hash = (hash ^ ((u64)high << 32 | low)) * 0x9e3779b97f4a7c15;
      return hash ^ hash >> 32;
    };
    return mix(mix(0, axes[0], axes[1]), axes[2], item) * 0xd6e8feb86659fd93;
  }
};

struct Located {
  Key key;
  bool is_finite, fits;
};

DEVICE Located locate(const Assign& job, u32 index) {
  const Point point = load_point(job.points, index);
  const Real coordinates[] = {point.x, point.y, point.z};
  const i64 item = load_item(job.points, index);
  Located located = {{{}, (i32)item}, is_finite(point), item == (i32)item};
#pragma unroll
  for (u32 axis = 0; axis < 3; ++axis) {
    const Real voxel = floor(coordinates[axis] / (Real)job.voxel_size[axis]);
    const bool fits = voxel >= Real(-0x1p31) && voxel < Real(0x1p31);
    located.key.axes[axis] = fits ? (i32)voxel : 0;
    located.fits &= fits;
  }
  return located;
}

// A bid is never zero, and is the higher the earlier its position.
DEVICE u32 bidder(const Assign& job, u32 bid) { return job.points.count - (bid >> job.print_bits); }

// Bids for a voxel's slot, which it returns. `leads` is whether no earlier point has bid so far.
DEVICE u32 bid_for_slot(const Assign& job, const Key& key, u32 position, bool& leads) {
  const u64 hash = key.hash();
  const u32 print_mask = (1u << job.print_bits) - 1;
  const u32 bid = (job.points.count - position) << job.print_bits | ((u32)hash & print_mask);
  for (u32 slot = __umulhi(hash >> 32, job.slot_count);; slot = slot + 1 < job.slot_count ? slot + 1 : 0) {
    u32* const best = job.slots + 2 * (u64)slot;
    u32 rival = atomicCAS(best, 0, bid);
    if (rival != 0) {
      if ((rival ^ bid) & print_mask || !(locate(job, bidder(job, rival)).key == key)) continue;
      if (rival < bid) rival = atomicMax(best, bid);
      if (rival < bid) toggle(job.firsts, bidder(job, rival));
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

  // Returns the cell of a point's voxel. `is_new` is true for one of the voxel's points.
  DEVICE u32 enter(u32 offset, bool& is_new) {
    const Key key = keys[offset];
    for (u32 cell = __umulhi(key.short_hash(), 2 * TILE);; cell = (cell + 1) % (2 * TILE)) {
      const u32 rival = atomicCAS(&cells[cell], NONE, offset);
      is_new = rival == NONE;
      if (!is_new && !(keys[rival] == key)) continue;
      if (!is_new && offset < rival) atomicMin(&cells[cell], offset);
      atomicAdd(&counts[cell], 1);
      return cell;
    }
  }
};

KERNEL(THREADS) elect_firsts(Assign job) {
  __shared__ TileVoxels tile;
  __shared__ Queue<TILE> new_cells;
  __shared__ u32 leaders[TILE / 32];
  admit_next_kernel();
  new_cells.clear();
  if (threadIdx.x < TILE / 32) leaders[threadIdx.x] = 0;
  const u32 start = blockIdx.x * TILE;
  u32 cells[ROUNDS];
  bool has_voxel[ROUNDS], is_new[ROUNDS] = {};
#pragma unroll
  for (u32 round = 0; round < ROUNDS; ++round) {
    const u32 offset = round * THREADS + threadIdx.x, position = start + offset;
    const Located located = locate(job, min(position, job.points.count - 1));
    tile.keys[offset] = located.key;
    tile.cells[offset] = tile.cells[TILE + offset] = NONE;
    tile.counts[offset] = tile.counts[TILE + offset] = 0;
    has_voxel[round] = position < job.points.count && located.is_finite;
    if (has_voxel[round] && !located.fits) atomicMax(job.first_beyond, ~position);
  }
  __syncthreads();
#pragma unroll
  for (u32 round = 0; round < ROUNDS; ++round) {
    cells[round] = has_voxel[round] ? tile.enter(round * THREADS + threadIdx.x, is_new[round]) : NONE;
  }
  new_cells.push(is_new, [&](u32 round) { return cells[round]; });
  __syncthreads();

  for (u32 place = threadIdx.x; place < new_cells.length; place += THREADS) {
    const u32 cell = new_cells.items[place], offset = tile.cells[cell];
    bool leads;
    const u32 slot = tile.cells[cell] = bid_for_slot(job, tile.keys[offset], start + offset, leads);
    atomicAdd(job.slots + 2 * (u64)slot + 1, tile.counts[cell]);
    if (leads) atomicOr(&leaders[offset / 32], 1u << offset % 32);
  }
  __syncthreads();

  if (threadIdx.x < TILE / 32 && leaders[threadIdx.x]) {
    toggle_word(job.firsts, start + 32 * threadIdx.x, leaders[threadIdx.x]);
  }
#pragma unroll
  for (u32 round = 0; round < ROUNDS; ++round) {
    const u32 position = start + round * THREADS + threadIdx.x, cell = cells[round];
    if (position < job.points.count) job.inverse[position] = cell == NONE ? NONE : tile.cells[cell];
  }
}

KERNEL(RANK_BLOCK) rank_firsts(Assign job) {
  await_previous_kernel();
  const u32 beyond = *job.first_beyond;
  u32 voxels;
  if (rank_bits(job.firsts, voxels)) *job.report = beyond ? (i32)beyond : (i64)voxels;
}

KERNEL(THREADS) write_voxels(Assign job) {
  const u32 position = thread_id();
  const u32 slot = position < job.points.count ? job.inverse[position] : NONE;
  if (slot == NONE) return;
  const uint2 bid_and_count = ((const uint2*)job.slots)[slot];
  const u32 first = bidder(job, bid_and_count.x);
  const u64 voxel = job.inverse[position] = Ranked::at(job.firsts, first).rank;
  if (first != position) return;
  const Key key = locate(job, position).key;
#pragma unroll
  for (u32 axis = 0; axis < 3; ++axis) {
    if (axis < job.points.dims) job.coords[voxel * job.points.dims + axis] = key.axes[axis];
  }
  if (job.points.batch) job.batch[voxel] = key.item;
  job.counts[voxel] = bid_and_count.y;
}
