// src/periodic/mod.rs explains the method.

#include "periodic/lattice.cuh"
#include "search/cell_runs.cuh"

DEVICE Point given_position(const WrapAtoms& job, u32 index) {
  if (job.is_double) return load_point(job.positions, index);
  const u32 dims = job.positions.dims;
  const f32* given = (const f32*)job.positions.coordinates + (u64)index * dims;
  return {given[0], dims > 1 ? given[1] : 0, dims > 2 ? given[2] : 0};
}

// A thread checks one lattice and wraps one atom.
KERNEL(ATOM_THREADS) wrap_atoms(WrapAtoms job) {
  const u32 index = thread_id(), dims = job.positions.dims;
  const auto report = [&](u64 kind) {
    if (kind) atomicMax(&job.status->fault, kind | ~index);
    return kind != 0;
  };
  Lattice lattice;
  if (index < job.lattice_count) report(lattice.load(job, index));
  if (index >= job.positions.count) return;

  const u64 number = job.is_per_item ? load_item(job.positions, index) : 0;
  Point position = given_position(job, index);
  Atom atom;
  if (report(number < job.lattice_count ? 0 : NO_CELL) || lattice.load(job, number) ||
      !is_finite(position) || report(lattice.wrap(position, number, atom))) {
    atom = {};
    position.x = infinity();
  }
  job.atoms[index] = atom;
  f64* wrapped = job.wrapped + (u64)index * dims;
  wrapped[0] = position.x;
  if (dims > 1) wrapped[1] = position.y;
  if (dims > 2) wrapped[2] = position.z;
}

DEVICE u64 row_count(const FindPairs& find) { return (u64)find.records.count * find.parts; }

// After the count. It is -1 if there is a fault or there are too many.
DEVICE i64 pair_count(const FindPairs& find) {
  const u64 pairs = find.row_splits[row_count(find)] * find.copies;
  return find.status->fault || pairs > find.most_pairs ? -1 : (i64)pairs;
}

// One thread's share of one atom's images. Atoms are taken in the order of their slots, so that a
// warp's lanes read the same records.
struct Row {
  Record own;
  u32 slot, part;

  DEVICE Row(const FindPairs& find)
      : slot((u32)thread_id() % find.records.count), part((u32)thread_id() / find.records.count) {
    own = load_record(find.records, slot);
  }

  DEVICE u64 number(const FindPairs& find) const { return (u64)slot * find.parts + part; }

  // Calls `take(j, number of the image)` for each pair but the mirrors, and `goes_on()` before each image.
  template <class GoesOn, class Take>
  DEVICE void walk(const FindPairs& find, GoesOn goes_on, Take take) const {
    constexpr u32 STEP = 4;
    static_assert(STEP <= GROUP, "a step may read only the spare records");
    const Atom& atom = find.atoms[own.index];
    const u32 images = atom.images[0] * atom.images[1] * atom.images[2];
    const u32 share = (images + find.parts - 1) / find.parts, end = min(images, (part + 1) * share);
    Query query = {};
    query.item = BATCHED ? find.records.items[slot] : 0;
    query.is_finite = true;
    for (u32 number = part * share; number < end && goes_on(); ++number) {
      // Skipped in a loop of their own, so that the lanes search together.
      Shift image = image_of(atom, number);
      while (image.is_negative() && ++number < end) image = image_of(atom, number);
      if (number == end) return;
      const u32 first_slot = number == 0 ? slot + 1 : 0;
      query.point = own.point - offset(rows_of(find.cells, atom.lattice), image);
      Runs runs(find.source, query);
      // The next run's bounds load while this one is tested.
      Run upcoming;
      for (bool more = runs.next(upcoming); more;) {
        const Run run = upcoming;
        more = runs.next(upcoming);
        for (u32 first = max(run.begin, first_slot); first < run.end; first += STEP) {
          Record records[STEP];
#pragma unroll
          for (u32 k = 0; k < STEP; ++k) records[k] = load_record(find.records, first + k);
#pragma unroll
          for (u32 k = 0; k < STEP; ++k) {
            const u32 j = records[k].index;
            const f64 squared = measure(records[k].point, query.point);
            bool is_pair = first + k < run.end & squared <= find.limits[0];
            if (BATCHED) is_pair &= __ldg(find.records.items + first + k) == query.item;
            if (is_pair && squared >= find.limits[1]) {
              const Point vector = towards(atom, find.atoms[j], image, find.cells).vector;
              is_pair = dot(vector, vector) < find.limits[2];
            }
            if (is_pair) take(j, number);
          }
        }
      }
    }
  }
};

KERNEL(ATOM_THREADS) count_pairs(FindPairs find) {
  if (thread_id() >= row_count(find) || find.status->fault) return;
  const Row row(find);
  u64 found = 0, reported = 0, so_far = *(volatile u64*)&find.status->pairs_so_far;
  // Short rows would contend for the total, and even too many of them are counted quickly.
  const auto report = [&] {
    if (found - reported >= 4096) {
      so_far = atomicAdd(&find.status->pairs_so_far, (found - reported) * find.copies);
      reported = found;
    }
    return so_far <= find.most_pairs;
  };
  row.walk(find, report, [&](u32, u32) { ++found; });
  report();
  find.row_splits[row.number(find) + 1] = found;
}

KERNEL(ATOM_THREADS) note_pairs(WritePairs list) {
  const FindPairs& find = list.find;
  if (thread_id() >= row_count(find) || pair_count(find) < 0) return;
  const Row row(find);
  u64 pair = find.row_splits[row.number(find)];
  const u64 end = min(find.row_splits[row.number(find) + 1], list.note_count);
  row.walk(find, [&] { return pair < end; }, [&](u32 j, u32 image) {
    if (pair < end) list.notes[pair++] = (u64)image << 32 | j;
  });
}

// Stores each thread's row and, in a full list, its negative. They pass through shared memory, so
// that a warp writes whole cache lines.
template <class T>
DEVICE void store_rows(const WritePairs& list, T* rows, Array<T, 3> row, bool negates) {
  __shared__ T staged[2 * 3 * PAIR_THREADS];
  const u32 dims = list.find.source.dims, copies = list.find.copies;
  T* own = staged + threadIdx.x * copies * dims;
#pragma unroll
  for (u32 axis = 0; axis < 3; ++axis) {
    if (axis == dims) break;
    // Neither gives -0.
    const T plus = T(0) + row[axis], minus = T(0) - row[axis];
    own[axis] = negates ? minus : plus;
    if (copies == 2) own[dims + axis] = negates ? plus : minus;
  }
  __syncthreads();
  const u64 first = (u64)blockIdx.x * PAIR_THREADS * copies;
  const u32 count = min(list.length - first, (u64)PAIR_THREADS * copies) * dims;
  for (u32 k = threadIdx.x; k < count; k += PAIR_THREADS) rows[first * dims + k] = staged[k];
}

// In three wide loads, since each lane reads another cache line. It leaves out `last_image`.
DEVICE Atom load_atom(const Atom* from) {
  union {
    uint4 quarters[4];
    Atom atom;
  } copy = {};
#pragma unroll
  for (u32 k = 0; k < 3; ++k) copy.quarters[k] = __ldg((const uint4*)from + k);
  return copy.atom;
}

// A thread for each note, or for its share of the padding.
KERNEL(PAIR_THREADS) write_pairs(WritePairs list) {
  const FindPairs& find = list.find;
  const i64 pair = thread_id() * find.copies, count = pair_count(find);
  if (pair == 0) *list.count = count;
  i64 own = -1, other = -1;
  Separation apart = {};
  if (pair < min(count, (i64)list.length)) {
    const u64 note = list.notes[thread_id()];
    other = (u32)note;
    const Atom far = load_atom(find.atoms + other);
    // The last slot whose notes start at or before this one.
    u32 slot = 0;
    for (u32 span = find.records.count; span > 1; span -= span / 2) {
      if (__ldg(find.row_splits + (slot + span / 2) * find.parts) <= thread_id()) slot += span / 2;
    }
    own = load_index(find.records, slot);
    apart = towards(find.atoms[own], far, image_of(find.atoms[own], note >> 32), find.cells);
  }
  const i64 i = min(own, other), j = max(own, other);
  if (find.copies == 2 && pair + 1 < list.length) {
    *(longlong2*)(list.i + pair) = {i, j};
    *(longlong2*)(list.j + pair) = {j, i};
  } else if (pair < list.length) {
    list.i[pair] = i, list.j[pair] = j;
  }
  const Point v = apart.vector;
  store_rows<i32>(list, list.shifts, {apart.shift.x, apart.shift.y, apart.shift.z}, other < own);
  if (list.is_double) store_rows<f64>(list, (f64*)list.vectors, {v.x, v.y, v.z}, other < own);
  else store_rows<f32>(list, (f32*)list.vectors, {(f32)v.x, (f32)v.y, (f32)v.z}, other < own);
}
