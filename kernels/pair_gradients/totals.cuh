// Sums of vectors for each point. src/pair_gradients/cuda.rs explains the deterministic ones.

#pragma once

constexpr u32 NO_POINT = ~0u;

template <class T>
using Vector = Array<T, 3>;

#if DETERMINISTIC

template <class T>
struct alignas(8 * sizeof(T)) Record {
  // For each axis its whole units, and for float64 then their fractions.
  u64 units[3 * sizeof(T) / 4];
  // For each axis, whether a term that is not finite pulls up, and then whether one pulls down.
  u32 pulls;

  DEVICE void note(u32* peak, const Vector<T>& term) {
    u32 exponent = 0, pulled = 0;
#pragma unroll
    for (u32 axis = 0; axis < 3; ++axis) {
      const f64 value = term[axis];
      if (isfinite(value)) exponent = max(exponent, __double2hiint(value) >> 20 & 0x7ff);
      else pulled |= (!(value < 0) | !(value > 0) << 3) << axis;
    }
    if (exponent) atomicMax(peak, exponent);
    if (pulled) atomicOr(&pulls, pulled);
  }

  // A unit is 2 to this power.
  static DEVICE i32 exponent(const Totals& totals, u32 peak) {
    return (i32)peak - 1022 - totals.term_bits;
  }

  DEVICE void add(const Totals& totals, u32 peak, u32 axis, T value) {
    if (value == 0 || !isfinite(value)) return;
    const f64 scaled = scalbn((f64)value, -exponent(totals, peak));
    const i64 whole = llrint(scaled);
    atomicAdd(&units[axis], whole);
    if constexpr (sizeof(T) == 8)
      atomicAdd(&units[3 + axis], llrint(scalbn(scaled - whole, totals.term_bits)));
  }

  DEVICE T total(const Totals& totals, u32 peak, u32 axis) const {
    const f32 infinity = __int_as_float(0x7f800000);
    const u32 pulled = pulls >> axis;
    if (pulled & 9) return (pulled & 1 ? infinity : 0) - (pulled & 8 ? infinity : 0);
    f64 sum = (i64)units[axis];
    if constexpr (sizeof(T) == 8) sum += scalbn((f64)(i64)units[3 + axis], -totals.term_bits);
    return scalbn(sum, exponent(totals, peak));
  }
};

#else

template <class T>
struct alignas(4 * sizeof(T)) Record {
  T sums[3];

  DEVICE void note(u32*, const Vector<T>&) {}

  DEVICE void add(const Totals&, u32, u32 axis, T value) {
    if (value != 0) atomicAdd(&sums[axis], value);
  }

  DEVICE T total(const Totals&, u32, u32 axis) const { return sums[axis]; }
};

#endif

DEVICE bool finds_peaks(const Totals& totals) { return DETERMINISTIC && totals.finds_peaks; }

// A point to add to. Making one starts a load, so a kernel makes them early.
struct Target {
  u32 point, peak;

  static DEVICE Target of(const Totals& totals, u32 point) {
    const bool has_peak = DETERMINISTIC && !totals.finds_peaks && point != NO_POINT;
    return {point, has_peak ? __ldg(totals.peaks + point) : 0};
  }
};

template <class T>
DEVICE void add(const Totals& totals, Target target, const Vector<T>& term) {
  if (target.point == NO_POINT) return;
  Record<T>& record = ((Record<T>*)totals.records)[target.point];
  if (finds_peaks(totals)) return record.note(totals.peaks + target.point, term);
#pragma unroll
  for (u32 axis = 0; axis < 3; ++axis) record.add(totals, target.peak, axis, term[axis]);
}

// As `add`, by a whole warp. Neighbouring lanes take a point's axes, which then make one request.
template <class T>
DEVICE void add_by_warp(const Totals& totals, Target target, const Vector<T>& term) {
  if (finds_peaks(totals)) return add(totals, target, term);
  __shared__ T staged[3 * THREADS];
  T* const of_warp = staged + 3 * (threadIdx.x - lane_id());
  __syncwarp();
#pragma unroll
  for (u32 axis = 0; axis < 3; ++axis) of_warp[3 * lane_id() + axis] = term[axis];
  __syncwarp();
#pragma unroll
  for (u32 round = 0; round < 3; ++round) {
    const u32 element = round * WARP_SIZE + lane_id();
    const u32 point = __shfl_sync(FULL_WARP, target.point, element / 3);
    const u32 peak = DETERMINISTIC ? __shfl_sync(FULL_WARP, target.peak, element / 3) : 0;
    if (point != NO_POINT)
      ((Record<T>*)totals.records)[point].add(totals, peak, element % 3, of_warp[element]);
  }
}

// As `add`, by a whole warp. Neighbouring lanes with one point sum their terms first.
template <class T>
DEVICE void add_by_runs(const Totals& totals, Target target, Vector<T> term) {
  const u32 previous = __shfl_up_sync(FULL_WARP, target.point, 1);
  const bool is_first = lane_id() == 0 || target.point != previous;
  const u32 later_firsts = __ballot_sync(FULL_WARP, is_first) >> lane_id() >> 1;
  const u32 left = later_firsts ? __ffs(later_firsts) : WARP_SIZE - lane_id();
#pragma unroll
  for (u32 distance = 1; distance < WARP_SIZE; distance *= 2) {
#pragma unroll
    for (u32 axis = 0; axis < 3; ++axis) {
      const T later = __shfl_down_sync(FULL_WARP, term[axis], distance);
      if (distance < left) term[axis] += later;
    }
  }
  if (is_first) add(totals, target, term);
}

template <class T>
DEVICE void write_own_total(const Totals& totals) {
  const u64 point = thread_id() / totals.dims;
  if (point >= totals.count) return;
  const Record<T>& record = ((const Record<T>*)totals.records)[point];
  const u32 peak = Target::of(totals, point).peak;
  ((T*)totals.result)[thread_id()] = record.total(totals, peak, thread_id() - point * totals.dims);
}
