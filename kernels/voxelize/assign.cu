// Each point's voxel. src/voxelize/assign/canvas.rs has the same arithmetic.

constexpr bool COUNTS_POSITIONS = true;

#include "voxelize/election.cuh"

// Returns whether a coordinate is on the canvas. Clears `fits` if its voxel is beyond int32.
template <class T>
DEVICE bool find_voxel(const Canvas& canvas, u32 axis, T value, i32& voxel, bool& fits) {
  using Wide = typename Pick<IS_INTEGER, i64, T>::Type;
  const Wide low = canvas.low[axis], high = canvas.high[axis], size = canvas.voxel_size[axis];
  bool is_in = !canvas.is_bounded || (low <= value && value < high);
  i64 wide;
  if constexpr (IS_INTEGER) {
    wide = floor_divided(is_in ? value - low : 0, size);
  } else {
    is_in &= isfinite(value);
    // The conversion saturates.
    wide = min((i64)floor((value - low) / size), canvas.last[axis]);
  }
  voxel = wide;
  fits &= voxel == wide;
  return is_in;
}

// Returns whether a point is on the canvas.
DEVICE bool locate(const Assign& job, u32 index, Key& key, bool& fits) {
  const i64 item = load_item(job.points, index);
  key = {{}, (i32)item};
  fits = item == key.item;
  Coordinate values[3];
#pragma unroll
  for (u32 axis = 0; axis < 3; ++axis) values[axis] = load_coordinate(job.points, index, axis);
  bool is_in = true;
#pragma unroll
  for (u32 axis = 0; axis < 3; ++axis) {
    if (axis < job.points.dims) {
      is_in &= find_voxel(job.canvas, axis, values[axis], key.axes[axis], fits);
    }
  }
  return is_in;
}

KERNEL(THREADS) elect_firsts(Assign job) {
  admit_next_kernel();
  elect(job.election, job.inverse, [&](u32 position, Key& key) {
    bool fits;
    const bool is_in = locate(job, position, key, fits);
    if (is_in && !fits && job.first_beyond) {
      await_previous_kernel();
      atomicMax(job.first_beyond, ~position);
    }
    return is_in && fits;
  });
}

KERNEL(RANK_BLOCK) rank_firsts(Assign job) {
  admit_next_kernel();
  await_previous_kernel();
  const u32 beyond = job.first_beyond ? *job.first_beyond : 0;
  u32 voxels;
  if (rank_bits(job.election.firsts, voxels)) *job.report = beyond ? (i32)beyond : (i64)voxels;
}

KERNEL(THREADS) write_voxels(Assign job) {
  admit_next_kernel();
  await_previous_kernel();
  const u32 position = thread_id(), dims = job.points.dims;
  if (position < job.rows && position >= *job.report) {
    Key{}.store(job.coords, job.batch, dims, position);
    job.counts[position] = 0;
  }
  if (position >= job.points.count) return;
  const u32 slot = job.inverse[position];
  u32 voxel = NONE;
  if (slot != NONE) {
    const uint2 bid_and_count = *(const uint2*)slot_at(job.election, slot);
    const u32 first = bidder(job.election, bid_and_count.x);
    const u32 rank = Ranked::at(job.election.firsts, first).rank;
    voxel = rank < job.rows ? rank : NONE;
    if (first == position && voxel != NONE) {
      Key key;
      bool fits;
      locate(job, position, key, fits);
      key.store(job.coords, job.batch, dims, voxel);
      job.counts[voxel] = bid_and_count.y;
    }
  }
  job.inverse[position] = voxel;
  if (job.copy) job.copy[position] = voxel;
}
