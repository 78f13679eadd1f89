// src/voxelize/assign.rs is the same on the CPU, and explains it.

DEVICE u32 key_width(const DeviceCloud& points) { return points.dims + (points.batch != nullptr); }

// Keeps the first point for which `applies`. Every lane of the warp must call it.
DEVICE void note_first(u32* first, bool applies) {
  const u32 lanes = __ballot_sync(FULL_WARP, applies), mark = ~(u32)thread_id();
  if (applies && !(lanes & lanes_below()) && *(volatile u32*)first < mark) atomicMax(first, mark);
}

KERNEL(THREADS) voxel_keys(Assign job) {
  const u32 index = thread_id();
  bool finite = false, is_far = false, is_wide = false;
  if (index < job.points.count) {
    const Point point = load_point(job.points, index);
    const Real coordinates[] = {point.x, point.y, point.z};
    i32* key = job.keys + (u64)index * key_width(job.points);
    finite = is_finite(point);
#pragma unroll
    for (u32 axis = 0; axis < 3; ++axis) {
      if (axis == job.points.dims) break;
      const Real voxel = floor(coordinates[axis] / (Real)job.voxel_size[axis]);
      const bool fits = voxel >= Real(-0x1p31) && voxel < Real(0x1p31);
      key[axis] = fits ? (i32)voxel : 0;
      is_far |= !fits;
    }
    const i64 item = load_item(job.points, index);
    if (job.points.batch) key[job.points.dims] = item;
    is_wide = item != (i32)item;
  }
  // Only a point after one that is not finite can be the first, so few warps touch the word.
  bool follows_finite = __shfl_up_sync(FULL_WARP, finite, 1);
  if (lane_id() == 0) follows_finite = finite && index > 0 && is_finite(load_point(job.points, index - 1));
  note_first(job.status + FIRST_FINITE, finite && !follows_finite);
  note_first(job.status + FIRST_FAR, finite && is_far);
  note_first(job.status + FIRST_WIDE_ITEM, finite && is_wide);
}

KERNEL(THREADS) borrow_first_key(Assign job) {
  const u32 index = thread_id(), first = ~job.status[FIRST_FINITE];
  if (max(index, first) >= job.points.count || is_finite(load_point(job.points, index))) return;
  const u64 width = key_width(job.points);
  for (u32 i = 0; i < width; ++i) job.keys[index * width + i] = job.keys[first * width + i];
}

KERNEL(THREADS) count_points(Assign job) {
  const u32 index = thread_id();
  i32 voxel = -1;
  if (index < job.points.count) {
    voxel = job.inverse[index];
    if (!is_finite(load_point(job.points, index))) job.inverse[index] = voxel = -1;
  }
  // Scans list a voxel's points together, so one lane adds for all that share one.
  const u32 sharers = __match_any_sync(FULL_WARP, voxel);
  __shared__ u32 voxels;
  if (threadIdx.x == 0) voxels = 0;
  __syncthreads();
  if (voxel >= 0 && !(sharers & lanes_below())) {
    atomicAdd(job.status + STATUS_WORDS + voxel, __popc(sharers));
    atomicMax(&voxels, (u32)voxel + 1);
  }
  __syncthreads();
  if (threadIdx.x == 0) atomicMax(job.status + VOXELS, voxels);
}

KERNEL(THREADS) write_voxels(WriteVoxels job) {
  const u64 voxel = thread_id();
  if (voxel >= job.status[VOXELS]) return;
  const i32* key = job.key_buffer + voxel * (job.dims + (job.batch != nullptr));
  for (u32 axis = 0; axis < job.dims; ++axis) job.coords[voxel * job.dims + axis] = key[axis];
  if (job.batch) job.batch[voxel] = key[job.dims];
  job.counts[voxel] = job.status[STATUS_WORDS + voxel];
}
