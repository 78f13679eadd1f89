// The flat backend: buckets of four slots, probed in order, with no tombstones. A thread serves a
// key. src/hashmap/cpu/flat.rs is the same table, and explains the flags.

constexpr bool SLOT_HAS_REST = KEY_WORDS > 1 && KEY_IS_INLINE;
#if __CUDA_ARCH__ >= 900
constexpr bool CLAIMS_WHOLE_SLOT = true;
#else
constexpr bool CLAIMS_WHOLE_SLOT = !SLOT_HAS_REST;
#endif
constexpr u32 SLOT_WORDS = SLOT_HAS_REST ? 4 : 2;

struct Slot {
  u32 state, tag, rest[2];

  DEVICE u32 value() const { return state & VALUE_MASK; }
  DEVICE u64 head() const { return (u64)tag << 32 | state; }
  DEVICE u64 tail() const { return (u64)rest[1] << 32 | rest[0]; }
};

// A copy of a bucket, perhaps from L1 and stale. That is safe: within a pass a slot only fills or
// takes a better bid, and every change is an atomic that returns the truth.
struct Bucket {
  Slot slots[BUCKET_SLOTS];

  DEVICE bool overflowed() const { return slots[0].state & OVERFLOWED; }

  // Indexing by a variable would put the bucket in local memory.
  DEVICE Slot pick(u32 index) const {
    Slot picked = slots[0];
#pragma unroll
    for (u32 i = 1; i < BUCKET_SLOTS; ++i) {
      if (index == i) picked = slots[i];
    }
    return picked;
  }

  DEVICE u32 empties() const {
    u32 mask = 0;
#pragma unroll
    for (u32 i = 0; i < BUCKET_SLOTS; ++i) mask |= (u32)(slots[i].value() == 0) << i;
    return mask;
  }
};

// A slot that holds the key; its state is 0 if there is none.
struct Match {
  u32 slot, state;
};

template <Pass PASS>
struct Table {
  const Job& job;
  // An insert's bid is the row `high_water + position`. If all keys are new, that is final.
  u32 high_water;

  static constexpr bool BIDS_ARE_ROWS = true;

  DEVICE u32 home(const Probe& probe) const {
    return 2 * probe.line(job.bucket_count / 2) + probe.half;
  }

  DEVICE u32 find(bool active, const Probe& probe) const {
    if (!active) return NO_ROW;
    const u32 row = (search(probe).state & VALUE_MASK) - 1;
    return row < job.capacity ? row : NO_ROW;
  }

  // The first pass of an insert, for a whole warp.
  DEVICE Outcome claim(bool active, const Probe& probe, u32 position, u32 room) const {
    u32 index = home(probe);
    Bucket bucket = {};
    Match match = {};
    if (active) {
      bucket = load(index);
      match = match_in(bucket, index, probe);
      if (!match.state && bucket.overflowed()) match = search_from(after(index), probe);
    }

    // No slot empties during this pass, and all occurrences of a key try the same slots in the
    // same order, so they meet in one.
    Outcome outcome = Outcome::no_slot();
    bool seeking = active && !match.state;
    u32 empties = bucket.empties(), buckets_left = job.bucket_count;
    while (__any_sync(FULL_WARP, seeking)) {
      const bool was_seeking = seeking;
      for (u32 step = 0; seeking && step < STEPS_BETWEEN_CHECKS; ++step) {
        if (!empties) {
          if (--buckets_left == 0) {
            control(job)->full = 1;
            seeking = false;
            break;
          }
          index = after(index);
          bucket = load(index);
          match = match_in(bucket, index, probe);
          empties = bucket.empties();
        }
        if (empties && !match.state) {
          const u32 i = __ffs(empties) - 1, slot = index * BUCKET_SLOTS + i;
          const Slot seen = fill_if_empty(slot, bucket.pick(i), probe, position);
          if (seen.value() == 0) {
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
        if (lane_id() == 0 && claims) atomicAdd(&control(job)->claims, claims);
      }
      if (seeking) {
        seeking = read_latest(&control(job)->claims) <= room && !read_latest(&control(job)->full);
      }
    }
    return match.state ? contend(match, position) : outcome;
  }

  // The first pass of an erase.
  DEVICE Outcome mark(bool active, const Probe& probe, u32 position) const {
    const Match match = active ? search(probe) : Match{};
    return match.state ? contend(match, position) : Outcome::no_slot();
  }

  // A streaming pass over the slots costs about as much as random writes to a sixth of them.
  DEVICE bool is_worth_a_sweep(u32 count) const { return count > slot_count() / 6; }

  // Gives its row to a claimed slot, which names `position`, unless a sweep does.
  DEVICE void settle(u32 slot, const Probe& probe, u32 position, u32 row, bool swept) const {
    if (!swept) rebid(slot, position, row);
    for (u32 index = home(probe); index != slot / BUCKET_SLOTS; index = after(index)) {
      atomicAdd(&job.extra[index], 1);
      atomicOr(state(index * BUCKET_SLOTS), OVERFLOWED);
    }
  }

  template <class RowOf>
  DEVICE void settle_all(RowOf row_of) const {
    for_each_bid([&](u32 slot, u32 position) { rebid(slot, position, row_of(position)); });
  }

  // Empties a slot that was marked, or claimed by a refused batch, unless a sweep does.
  DEVICE void remove(bool active, u32 slot, const Probe& probe, bool swept) const {
    if (!active) return;
    if (!swept) atomicAnd(state(slot), OVERFLOWED);
    if (PASS != Pass::Erase) return;
    for (u32 index = home(probe); index != slot / BUCKET_SLOTS; index = after(index)) {
      if (atomicSub(&job.extra[index], 1) == 1) atomicAnd(state(index * BUCKET_SLOTS), VALUE_MASK);
    }
  }

  DEVICE void remove_all() const {
    for_each_bid([&](u32 slot, u32) { atomicAnd(state(slot), OVERFLOWED); });
  }

 private:
  static constexpr u32 STEPS_BETWEEN_CHECKS = 8;

  DEVICE u32 slot_count() const { return job.bucket_count * BUCKET_SLOTS; }
  DEVICE u32* state(u32 slot) const { return job.slots + (u64)slot * SLOT_WORDS; }
  DEVICE u32 after(u32 index) const { return index + 1 == job.bucket_count ? 0 : index + 1; }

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

  // An erase bids with values above any row, the highest for the first position.
  DEVICE Owner owner(u32 state) const {
    const u32 value = state & VALUE_MASK;
    if (PASS == Pass::Insert && value > high_water) return {true, value - 1 - high_water};
    if (PASS == Pass::Erase && value > job.capacity) return {true, VALUE_MASK - value};
    return {false, value - 1};
  }

  DEVICE u32 bid(u32 position) const {
    return PASS == Pass::Insert ? high_water + position + 1 : VALUE_MASK - position;
  }

  // Whether a slot shows all of its key. A claim in two steps may not have written the rest yet.
  DEVICE bool is_whole(const Slot& slot) const {
    return KEY_IS_INLINE &&
           (CLAIMS_WHOLE_SLOT || PASS != Pass::Insert || !owner(slot.state).is_position);
  }

  DEVICE bool may_hold(const Slot& slot, const Probe& probe) const {
    const bool rest_differs = SLOT_HAS_REST && is_whole(slot) &&
                              ((slot.rest[0] != probe.rest[0]) | (slot.rest[1] != probe.rest[1]));
    return (slot.value() != 0) & (slot.tag == probe.tag) & !rest_differs;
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

  DEVICE Match search(const Probe& probe) const { return search_from(home(probe), probe); }

  DEVICE Match search_from(u32 index, const Probe& probe) const {
    // Only a damaged table has every bucket flagged.
    for (u32 step = 0; step < job.bucket_count; ++step, index = after(index)) {
      const Bucket bucket = load(index);
      const Match match = match_in(bucket, index, probe);
      if (match.state || !bucket.overflowed()) return match;
    }
    return {};
  }

  // Compare-and-swap of a slot that was `empty`, stale key and all. Returns what it held.
  DEVICE Slot fill_if_empty(u32 slot, const Slot& empty, const Probe& probe, u32 position) const {
    const Slot filled = {empty.state | bid(position), probe.tag, {probe.rest[0], probe.rest[1]}};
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
  DEVICE void for_each_bid(Visit visit) const {
    constexpr u32 IN_FLIGHT = 2;
    for (u64 first = thread_id(); first < slot_count(); first += IN_FLIGHT * thread_count()) {
      u32 states[IN_FLIGHT];
#pragma unroll
      for (u32 i = 0; i < IN_FLIGHT; ++i) {
        const u64 slot = first + i * thread_count();
        states[i] = slot < slot_count() ? __ldcg(state(slot)) : 0;
      }
#pragma unroll
      for (u32 i = 0; i < IN_FLIGHT; ++i) {
        const Owner bidder = owner(states[i]);
        if (bidder.is_position) visit(first + i * thread_count(), bidder.index);
      }
    }
  }
};
