// The flat backend: buckets of four slots, probed in order, with no tombstones. A thread serves a
// key. src/hashmap/cpu/flat.rs is the same table, and explains the flags.

#pragma once

#include "hashmap/election.cuh"

namespace flat {

constexpr bool SLOT_HAS_REST = KEY_WORDS > 1 && KEY_IS_INLINE;
// NVRTC has a 128-bit compare-and-swap from 12.3 on.
#if __CUDA_ARCH__ >= 900 && 100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ >= 1203
constexpr bool CLAIMS_WHOLE_SLOT = true;
#else
constexpr bool CLAIMS_WHOLE_SLOT = !SLOT_HAS_REST;
#endif
constexpr u32 SLOT_WORDS = SLOT_HAS_REST ? 4 : 2;

struct Slot {
  u32 state, tag, rest[2];

  DEVICE u64 head() const { return (u64)tag << 32 | state; }
  DEVICE u64 tail() const { return (u64)rest[1] << 32 | rest[0]; }
};

// A copy of a bucket, perhaps from L1 and stale. That is safe: within a pass a slot only fills or
// takes a better bid, and every change is an atomic that returns the truth. An aligned 16-byte load
// lies in one sector, so it never sees half of a claim.
struct Bucket {
  Slot slots[BUCKET_SLOTS];

  DEVICE u32 flag(const Probe& probe) const { return pick(probe.flag_slot).state & OVERFLOWED; }

  // Indexing by a variable would put the bucket in local memory.
  DEVICE Slot pick(u32 index) const {
    Slot picked = slots[0];
#pragma unroll
    for (u32 i = 1; i < BUCKET_SLOTS; ++i) {
      if (index == i) picked = slots[i];
    }
    return picked;
  }
};

// A slot that holds the key; its state is 0 if there is none.
struct Match {
  u32 slot, state;
};

template <Pass PASS>
struct Table {
  const Job& job;
  Heap heap;

  // An insert's bid is the row `high_water + position`. If all keys are new, that is final.
  static constexpr bool BIDS_ARE_ROWS = true;

  DEVICE u32 find(bool active, const Probe& probe) const {
    const u32 row = find_or_defer(active, probe);
    return row == DEFERRED ? finish_find(probe) : row;
  }

  // DEFERRED for the few keys that need a second bucket, which the whole warp would wait for.
  DEVICE u32 find_or_defer(bool active, const Probe& probe) const {
    const u32 index = probe.home(job);
    if (!KEY_IS_INLINE) return active ? row_in(search_from(index, probe).state) : NO_ROW;
    // Once the table is cached, instructions limit a lookup, so this builds no `Match`.
    const u32 answer = SLOT_HAS_REST ? answer_together(index, probe) : answer_alone(index, probe);
    return !active ? NO_ROW : answer == OVERFLOWED ? DEFERRED : row_in(answer);
  }

  // A lane may call this alone.
  DEVICE u32 finish_find(const Probe& probe) const {
    u32 index = probe.home(job), answer = OVERFLOWED;
    for (u32 step = 0; answer == OVERFLOWED && may_pass(index, step); ++step) {
      index = after(index);
      answer = answer_alone(index, probe);
    }
    return row_in(answer);
  }

  // The first pass of an insert, for a whole warp.
  DEVICE Outcome claim(bool active, const Probe& probe, u32 position) const {
    const u32 room = heap.room(job);
    u32 index = probe.home(job);
    Bucket bucket = load_together(active, index);
    Match match = search_in(bucket, index, probe);

    // No slot empties during this pass, and all occurrences of a key try the same slots in the
    // same order, so they meet in one.
    Outcome outcome = Outcome::no_slot();
    bool seeking = active && !match.state;
    u32 empties = empties_in(bucket), buckets_left = job.bucket_count;
    while (__any_sync(FULL_WARP, seeking)) {
      const bool was_seeking = seeking;
      for (u32 step = 0; seeking && step < STEPS_BETWEEN_CHECKS; ++step) {
        if (!empties) {
          if (--buckets_left == 0) {
            // Any count above the room stops the other keys from looking.
            atomicOr(&job.header[CLAIMS], 1u << 31);
            seeking = false;
            break;
          }
          index = after(index);
          bucket = load(index);
          match = match_in(bucket, index, probe);
          empties = empties_in(bucket);
        }
        if (empties && !match.state) {
          const u32 i = __ffs(empties) - 1, slot = index * BUCKET_SLOTS + i;
          const Slot seen = fill_if_empty(slot, bucket.pick(i), probe, position);
          if (is_empty(seen.state)) {
            outcome = Outcome::holder(slot);
          } else if (holds(seen, probe)) {
            match = {slot, seen.state};
          }
          empties &= empties - 1;
        }
        seeking = !match.state && outcome.record == NO_SLOT;
      }
      // A batch that cannot fit would fill the table and then crawl through it.
      if (job.count > room) {
        const u32 claims = __popc(__ballot_sync(FULL_WARP, was_seeking && outcome.record >= HOLDER));
        if (lane_id() == 0 && claims) atomicAdd(&job.header[CLAIMS], claims);
      }
      if (seeking) seeking = read_latest(&job.header[CLAIMS]) <= room;
    }
    return match.state ? contend(match, position) : outcome;
  }

  // The first pass of an erase.
  DEVICE Outcome mark(bool active, const Probe& probe, u32 position) const {
    const Match match = search_in(load_together(active, probe.home(job)), probe.home(job), probe);
    return match.state ? contend(match, position) : Outcome::no_slot();
  }

  // Whether the last pass should stream over all slots, which costs about as much as random writes
  // to a sixth of them. An erase need not write at all, since its marks already mean empty.
  DEVICE bool sweeps(u32 winner_count) const {
    return PASS == Pass::Erase ? heap.runs_out_of_marks(job) : winner_count > slot_count() / 6;
  }

  // Gives its row to a claimed slot, which names `position`, unless a sweep does.
  DEVICE void settle(u32 slot, const Probe& probe, u32 position, u32 row, bool swept) const {
    if (!swept) rebid(slot, position, row);
    for (u32 index = probe.home(job); index != slot / BUCKET_SLOTS; index = after(index)) {
      atomicAdd(&job.extra[index], 1);
      atomicOr(state(index * BUCKET_SLOTS + probe.flag_slot), OVERFLOWED);
    }
  }

  template <class RowOf>
  DEVICE void settle_all(RowOf row_of) const {
    sweep([&](u32 slot, u32 seen) {
      const Owner bidder = owner(seen);
      if (bidder.is_position && !is_empty(seen)) rebid(slot, bidder.index, row_of(bidder.index));
    });
  }

  // Whether `remove` has anything to do for a marked slot.
  DEVICE bool has_to_remove(u32 slot, const Probe& probe) const {
    return slot / BUCKET_SLOTS != probe.home(job);
  }

  // Gives up a slot that was marked, or claimed by a refused batch.
  DEVICE void remove(bool active, u32 slot, const Probe& probe, bool swept) const {
    if (active && PASS == Pass::Insert && !swept) atomicAnd(state(slot), OVERFLOWED);
    if (!active || PASS == Pass::Insert) return;
    for (u32 index = probe.home(job); index != slot / BUCKET_SLOTS; index = after(index)) {
      if (atomicSub(&job.extra[index], 1) != 1) continue;
      for (u32 i = 0; i < BUCKET_SLOTS; ++i) atomicAnd(state(index * BUCKET_SLOTS + i), VALUE_MASK);
    }
  }

  DEVICE void remove_all() const {
    sweep([&](u32 slot, u32 seen) {
      if (owner(seen).is_position) atomicAnd(state(slot), OVERFLOWED);
    });
  }

 private:
  static constexpr u32 STEPS_BETWEEN_CHECKS = 8;

  DEVICE u32 slot_count() const { return job.bucket_count * BUCKET_SLOTS; }
  DEVICE u32* state(u32 slot) const { return job.slots + (u64)slot * SLOT_WORDS; }

  // The same seat in the next group, since a group's buckets fill together. Each lap moves on a seat.
  DEVICE u32 after(u32 index) const {
    const u32 next = index + GROUP_BUCKETS;
    return next < job.bucket_count ? next : (next + 1) % GROUP_BUCKETS;
  }

  // Always true of a flagged bucket in a sound table. A damaged one may have every flag set.
  DEVICE bool may_pass(u32 index, u32 step) const {
    return step < TRUSTED_STEPS || (step < job.bucket_count && job.extra[index] - 1 < job.capacity);
  }

  DEVICE u32 row_in(u32 state) const {
    const u32 row = (state & VALUE_MASK) - 1;
    return row < job.capacity ? row : NO_ROW;
  }

  DEVICE bool is_empty(u32 state) const {
    return (state & VALUE_MASK) - 1 >= VALUE_MASK - (PASS == Pass::Erase ? heap.marks : MAX_MARKS);
  }

  DEVICE u32 empties_in(const Bucket& bucket) const {
    u32 mask = 0;
#pragma unroll
    for (u32 i = 0; i < BUCKET_SLOTS; ++i) mask |= (u32)is_empty(bucket.slots[i].state) << i;
    return mask;
  }

  // The value of a live slot with this inline key, or 0.
  DEVICE u32 value_if_same(const Slot& slot, u32 tag, u32 second, u32 third) const {
    const u32 value = slot.state & VALUE_MASK;
    const bool same_rest = !SLOT_HAS_REST || ((slot.rest[0] == second) & (slot.rest[1] == third));
    return (slot.tag == tag) & same_rest & (value <= job.capacity) ? value : 0;
  }

  // An answer is the bucket's flag, with the key's value if the bucket has it.
  DEVICE u32 answer_alone(u32 index, const Probe& probe) const {
    const Bucket bucket = load(index);
    u32 answer = bucket.flag(probe);
#pragma unroll
    for (const Slot& slot : bucket.slots) {
      answer |= value_if_same(slot, probe.tag, probe.rest[0], probe.rest[1]);
    }
    return answer;
  }

  // Four lanes read each of their four buckets together, a slot each. That takes a quarter of the
  // L1 lookups.
  DEVICE u32 answer_together(u32 index, const Probe& probe) const {
    const u32 seat = lane_id() % BUCKET_SLOTS, flag = seat == 0 ? OVERFLOWED : 0;
    const auto from = [](u32 value, u32 lane) { return __shfl_sync(FULL_WARP, value, lane, 4); };
    // The xor gives seat 0 the slot that has the key's flag.
    const u32 flagged = index * BUCKET_SLOTS + probe.flag_slot;
    uint4 words[BUCKET_SLOTS];
#pragma unroll
    for (u32 i = 0; i < BUCKET_SLOTS; ++i) {
      words[i] = __ldca((const uint4*)job.slots + (from(flagged, i) ^ seat));
    }
    u32 parts[BUCKET_SLOTS];
#pragma unroll
    for (u32 i = 0; i < BUCKET_SLOTS; ++i) {
      const Slot slot = {words[i].x, words[i].y, {words[i].z, words[i].w}};
      parts[i] = (slot.state & flag) |
                 value_if_same(slot, from(probe.tag, i), from(probe.rest[0], i), from(probe.rest[1], i));
    }
    // Lane `i` gathers the four lanes' `parts[i]`, in two exchanges.
    const auto exchange = [&](u32 even, u32 odd, u32 distance) {
      const bool is_odd = seat & distance;
      return (is_odd ? odd : even) | __shfl_xor_sync(FULL_WARP, is_odd ? even : odd, distance);
    };
    return exchange(exchange(parts[0], parts[1], 1), exchange(parts[2], parts[3], 1), 2);
  }

  // Reads as `answer_together` does, and then the four lanes trade slots until each has its own
  // bucket. That of an inactive lane is empty.
  DEVICE Bucket load_together(bool active, u32 index) const {
    if (!SLOT_HAS_REST) return active ? load(index) : Bucket{};
    const u32 seat = lane_id() % BUCKET_SLOTS;
    uint4 words[BUCKET_SLOTS];
#pragma unroll
    for (u32 i = 0; i < BUCKET_SLOTS; ++i) {
      const u32 theirs = __shfl_sync(FULL_WARP, active ? index : NO_ROW, i, 4);
      words[i] = theirs == NO_ROW ? uint4{} : __ldca((const uint4*)job.slots + (theirs * BUCKET_SLOTS + seat));
    }
#pragma unroll
    for (u32 distance = 1; distance < BUCKET_SLOTS; distance *= 2) {
      const bool is_odd = seat & distance;
      const auto trade = [&](u32& even, u32& odd) {
        const u32 theirs = __shfl_xor_sync(FULL_WARP, is_odd ? even : odd, distance);
        even = is_odd ? theirs : even;
        odd = is_odd ? odd : theirs;
      };
#pragma unroll
      for (u32 i = 0; i < BUCKET_SLOTS; ++i) {
        if (i & distance) continue;
        uint4 &even = words[i], &odd = words[i + distance];
        trade(even.x, odd.x), trade(even.y, odd.y), trade(even.z, odd.z), trade(even.w, odd.w);
      }
    }
    Bucket bucket;
#pragma unroll
    for (u32 i = 0; i < BUCKET_SLOTS; ++i) bucket.slots[i] = {words[i].x, words[i].y, {words[i].z, words[i].w}};
    return bucket;
  }

  // As `search_from` the key's home, whose bucket is at hand.
  DEVICE Match search_in(const Bucket& home, u32 index, const Probe& probe) const {
    const Match match = match_in(home, index, probe);
    return !match.state && home.flag(probe) ? search_from(after(index), probe) : match;
  }

  DEVICE Bucket load(u32 index) const {
    const uint4* words = (const uint4*)state(index * BUCKET_SLOTS);
    Bucket bucket;
#pragma unroll
    for (u32 i = 0; i < SLOT_WORDS; ++i) {
      const uint4 four = __ldca(words + i);
      if (SLOT_HAS_REST) {
        bucket.slots[i] = {four.x, four.y, {four.z, four.w}};
      } else {
        bucket.slots[2 * i % BUCKET_SLOTS] = {four.x, four.y};
        bucket.slots[(2 * i + 1) % BUCKET_SLOTS] = {four.z, four.w};
      }
    }
    return bucket;
  }

  // An erase bids with marks: values above any row, the highest for the first position.
  DEVICE Owner owner(u32 state) const {
    const u32 value = state & VALUE_MASK;
    if (PASS == Pass::Insert && value > heap.high_water) return {true, value - 1 - heap.high_water};
    if (PASS == Pass::Erase && value > job.capacity) return {true, VALUE_MASK - heap.marks - value};
    return {false, value - 1};
  }

  DEVICE u32 bid(u32 position) const {
    return PASS == Pass::Insert ? heap.high_water + position + 1 : VALUE_MASK - heap.marks - position;
  }

  // Whether a slot shows all of its key. A claim in two steps may not have written the rest yet.
  DEVICE bool is_whole(const Slot& slot) const {
    return KEY_IS_INLINE &&
           (CLAIMS_WHOLE_SLOT || PASS != Pass::Insert || !owner(slot.state).is_position);
  }

  DEVICE bool may_hold(const Slot& slot, const Probe& probe) const {
    const bool rest_differs = SLOT_HAS_REST && is_whole(slot) &&
                              ((slot.rest[0] != probe.rest[0]) | (slot.rest[1] != probe.rest[1]));
    return !is_empty(slot.state) & (slot.tag == probe.tag) & !rest_differs;
  }

  DEVICE bool holds(const Slot& slot, const Probe& probe) const {
    return may_hold(slot, probe) && (is_whole(slot) || probe.is_key_of(job, owner(slot.state)));
  }

  // The candidates share one loop, so that a warp's lanes fetch their owners' keys together.
  DEVICE Match match_in(const Bucket& bucket, u32 index, const Probe& probe) const {
    u32 candidates = 0;
#pragma unroll
    for (u32 i = 0; i < BUCKET_SLOTS; ++i) candidates |= (u32)may_hold(bucket.slots[i], probe) << i;
    for (; candidates; candidates &= candidates - 1) {
      const u32 i = __ffs(candidates) - 1;
      const Slot slot = bucket.pick(i);
      if (is_whole(slot) || probe.is_key_of(job, owner(slot.state))) {
        return {index * (u32)BUCKET_SLOTS + i, slot.state};
      }
    }
    return {};
  }

  DEVICE Match search_from(u32 index, const Probe& probe) const {
    for (u32 step = 0;; ++step, index = after(index)) {
      const Bucket bucket = load(index);
      const Match match = match_in(bucket, index, probe);
      if (match.state || !bucket.flag(probe) || !may_pass(index, step)) return match;
    }
  }

  // Compare-and-swap of a slot that was `empty`, stale key and all. Returns what it held.
  DEVICE Slot fill_if_empty(u32 slot, const Slot& empty, const Probe& probe, u32 position) const {
    const Slot filled = {(empty.state & OVERFLOWED) | bid(position), probe.tag, {probe.rest[0], probe.rest[1]}};
    u64* const address = (u64*)state(slot);
    u64 head, tail = 0;
    if constexpr (SLOT_HAS_REST && CLAIMS_WHOLE_SLOT) {
      asm volatile(
          "{ .reg .b128 expected, desired, seen;\n"
          "  mov.b128 expected, {%3, %4};\n"
          "  mov.b128 desired, {%5, %6};\n"
          "  atom.relaxed.gpu.global.cas.b128 seen, [%2], expected, desired;\n"
          "  mov.b128 {%0, %1}, seen; }"
          : "=l"(head), "=l"(tail)
          : "l"(address), "l"(empty.head()), "l"(empty.tail()), "l"(filled.head()),
            "l"(filled.tail())
          : "memory");
    } else {
      head = atomicCAS(address, empty.head(), filled.head());
      if (SLOT_HAS_REST && head == empty.head()) address[1] = filled.tail();
    }
    return {(u32)head, (u32)(head >> 32), {(u32)tail, (u32)(tail >> 32)}};
  }

  // Leaves the first position in a slot that holds the key.
  DEVICE Outcome contend(Match match, u32 position) const {
    Owner rival = owner(match.state);
    if (PASS == Pass::Insert && !rival.is_position) return Outcome::present(rival.index);
    if (!rival.is_position || rival.index > position) {
      // Flags change only in the last pass.
      const u32 own = (match.state & OVERFLOWED) | bid(position);
      u32* const address = state(match.slot);
      rival = owner(PASS == Pass::Insert ? atomicMin(address, own) : atomicMax(address, own));
    }
    return rival.is_position ? Outcome::repeat(rival.index) : Outcome::holder(match.slot, rival.index);
  }

  // By xor, since other threads set the flag in the same word meanwhile.
  DEVICE void rebid(u32 slot, u32 position, u32 row) const {
    const u32 change = (bid(position) ^ (row + 1)) & VALUE_MASK;
    if (change) atomicXor(state(slot), change);
  }

  template <class Visit>
  DEVICE void sweep(Visit visit) const {
    constexpr u32 IN_FLIGHT = 4;
    for (u64 first = thread_id(); first < slot_count(); first += IN_FLIGHT * thread_count()) {
      u32 states[IN_FLIGHT];
#pragma unroll
      for (u32 i = 0; i < IN_FLIGHT; ++i) {
        const u64 slot = first + i * thread_count();
        states[i] = slot < slot_count() ? __ldcg(state(slot)) : 0;
      }
#pragma unroll
      for (u32 i = 0; i < IN_FLIGHT; ++i) {
        visit(first + i * thread_count(), states[i]);
      }
    }
  }
};

}  // namespace flat
