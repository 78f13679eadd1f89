// The slab backend: each bucket is a chain of 128-byte slabs, filled from the front with no gaps.
// src/hashmap/cpu/slab.rs is the same table.
//
// A warp reads each of its keys' slabs in one access and votes on the entries. Then every lane
// follows up its own key's result, so that the key comparisons and atomics are in flight together.

#pragma once

#include "hashmap/slab_pool.cuh"

namespace slab {

constexpr u32 ENTRY_LANES = FULL_WARP >> 1;

// The votes on one slab: a bit for each entry.
struct Scan {
  u32 candidates, empties;
};

// An entry that holds the key; it is 0 if there is none.
struct Match {
  u32 slot, entry;
};

template <Pass PASS>
struct Table {
  const Job& job;
  Heap heap;

  static constexpr bool BIDS_ARE_ROWS = false;

  DEVICE u32 find(bool active, const Probe& probe) const {
    const Match match = search(active, probe);
    return match.entry & SETTLED ? owner(match.entry).index : NO_ROW;
  }

  // This backend defers nothing: a second slab needs the whole warp anyway.
  DEVICE u32 find_or_defer(bool active, const Probe& probe) const { return find(active, probe); }
  DEVICE u32 finish_find(const Probe&) const { return NO_ROW; }

  // The first pass of an insert. The pool bounds what a batch that cannot fit claims.
  DEVICE Outcome claim(bool seeking, const Probe& probe, u32 position) const {
    Pool pool(job);
    Outcome outcome = Outcome::no_slot();
    Match match = {};
    u32 slab = probe.home(job);
    for (u32 step = 0; step <= job.pool_size && __any_sync(FULL_WARP, seeking); ++step) {
      const Scan votes = scan(seeking, slab, probe);
      if (seeking) {
        match = confirm(slab, votes.candidates, probe);
        // All occurrences of a key try the same entries in the same order, so they meet in one.
        for (u32 i = __ffs(votes.empties) - 1; i < SLAB_ENTRIES && !match.entry; ++i) {
          const u32 slot = slab * SLAB_WORDS + i;
          const u32 seen = atomicCAS(&job.slots[slot], 0, bid(probe, position));
          if (seen == 0) {
            outcome = Outcome::holder(slot);
            break;
          }
          if (has_fingerprint(seen, fingerprint(probe)) && probe.is_key_of(job, owner(seen))) {
            match = {slot, seen};
          }
        }
        seeking = !match.entry && outcome.record == NO_SLOT;
      }
      const bool at_end = seeking && read_latest(link(slab)) == 0;
      for (u32 lanes = __ballot_sync(FULL_WARP, at_end); lanes; lanes &= lanes - 1) {
        pool.extend(link(__shfl_sync(FULL_WARP, slab, __ffs(lanes) - 1)));
      }
      if (seeking) slab = next(slab);
      seeking = seeking && slab;
    }
    if (match.entry & SETTLED) return Outcome::present(owner(match.entry).index);
    return match.entry ? contend(match, probe, position) : outcome;
  }

  // The first pass of an erase.
  DEVICE Outcome mark(bool active, const Probe& probe, u32 position) const {
    const Match match = search(active, probe);
    return match.entry ? contend(match, probe, position) : Outcome::no_slot();
  }

  // Visiting every chain costs about as much as one random write to each.
  DEVICE bool sweeps(u32 winner_count) const { return winner_count > job.bucket_count; }

  DEVICE void settle(u32 slot, const Probe& probe, u32, u32 row, bool swept) const {
    if (!swept) job.slots[slot] = settled_entry(fingerprint(probe), row);
  }

  template <class RowOf>
  DEVICE void settle_all(RowOf row_of) const {
    for_each_chain([&](u32 slab) {
      for (u32 step = 0; step <= job.pool_size; ++step) {
        const u32 slot = slab * SLAB_WORDS + lane_id(), word = job.slots[slot];
        if (lane_id() < SLAB_ENTRIES && is_bid(word)) {
          const u32 position = owner(word).index;
          // A bid keeps less of the fingerprint if the batch is longer than the capacity.
          const bool is_short = job.position_mask > job.row_mask && position < job.count;
          const u32 print = is_short ? fingerprint(Probe(Key::load(job.keys, position))) : word;
          job.slots[slot] = settled_entry(print, row_of(position));
        }
        slab = next_of(__shfl_sync(FULL_WARP, word, SLAB_ENTRIES));
        if (!slab) break;
      }
    });
  }

  DEVICE bool has_to_remove(u32, const Probe&) const { return true; }

  // Drops a bid, unless a sweep does. One compaction drops all of a chain's bids, so a lane that
  // finds its own gone, or the chain locked, has nothing to do.
  DEVICE void remove(bool active, u32 slot, const Probe& probe, bool swept) const {
    if (swept) return;
    const u32 head = probe.home(job);
    const bool locks = active && is_bid(read_latest(&job.slots[slot])) &&
                       !(atomicOr(link(head), CHAIN_LOCKED) & CHAIN_LOCKED);
    u32 lanes = __ballot_sync(FULL_WARP, locks);
    if (!lanes) return;
    __threadfence();
    for (; lanes; lanes &= lanes - 1) compact(__shfl_sync(FULL_WARP, head, __ffs(lanes) - 1));
    __threadfence();
    __syncwarp();
    if (locks) atomicAnd(link(head), ~CHAIN_LOCKED);
  }

  DEVICE void remove_all() const {
    for_each_chain([&](u32 head) { compact(head); });
  }

 private:
  DEVICE u32* link(u32 slab) const { return &job.slots[slab * SLAB_WORDS + SLAB_ENTRIES]; }

  // The slab that a link names, or 0.
  DEVICE u32 next_of(u32 link) const {
    const u32 slab = link & ~CHAIN_LOCKED;
    return Pool::holds(job, slab) ? slab : 0;
  }

  // In a table overwritten with one value, a slab would follow itself.
  DEVICE u32 next(u32 slab) const {
    const u32 following = next_of(read_latest(link(slab)));
    return following == slab ? 0 : following;
  }

  static DEVICE bool is_bid(u32 entry) { return entry && !(entry & SETTLED); }
  static DEVICE u32 fingerprint(const Probe& probe) { return probe.tag * MIX_FINGERPRINT & ~SETTLED; }

  DEVICE u32 low_mask(u32 entry) const {
    return PASS == Pass::Find || entry & SETTLED ? job.row_mask : job.position_mask;
  }

  DEVICE Owner owner(u32 entry) const { return {!(entry & SETTLED), (entry & low_mask(entry)) - 1}; }

  DEVICE bool has_fingerprint(u32 entry, u32 fingerprint) const {
    return ((entry ^ fingerprint) & ~SETTLED & ~low_mask(entry)) == 0;
  }

  DEVICE u32 bid(const Probe& probe, u32 position) const {
    return (fingerprint(probe) & ~job.position_mask) | (position + 1);
  }

  DEVICE u32 settled_entry(u32 fingerprint, u32 row) const {
    return SETTLED | (fingerprint & ~job.row_mask) | (row + 1);
  }

  // The votes on each active lane's slab.
  DEVICE Scan scan(bool active, u32 slab, const Probe& probe) const {
    constexpr u32 IN_FLIGHT = 8;
    const u32 actives = __ballot_sync(FULL_WARP, active), own_print = fingerprint(probe);
    Scan own = {};
    for (u32 first = 0; first < WARP_SIZE; first += IN_FLIGHT) {
      const u32 group = actives >> first & ((1u << IN_FLIGHT) - 1);
      if (!group) continue;
      u32 words[IN_FLIGHT];
#pragma unroll
      for (u32 i = 0; i < IN_FLIGHT; ++i) {
        const u32 theirs = __shfl_sync(FULL_WARP, slab, first + i);
        // A stale copy from L1 is safe: see how `claim` treats an entry that it saw empty.
        words[i] = group >> i & 1 ? __ldca(&job.slots[theirs * (u32)SLAB_WORDS + lane_id()]) : 0;
      }
#pragma unroll
      for (u32 i = 0; i < IN_FLIGHT; ++i) {
        const u32 print = __shfl_sync(FULL_WARP, own_print, first + i);
        const u32 candidates = __ballot_sync(FULL_WARP, has_fingerprint(words[i], print));
        const u32 empties = __ballot_sync(FULL_WARP, words[i] == 0);
        if (lane_id() == first + i) own = {candidates, empties};
      }
    }
    return {own.candidates & ~own.empties & ENTRY_LANES, own.empties & ENTRY_LANES};
  }

  DEVICE Match confirm(u32 slab, u32 candidates, const Probe& probe) const {
    for (; candidates; candidates &= candidates - 1) {
      const u32 slot = slab * SLAB_WORDS + __ffs(candidates) - 1;
      const u32 entry = PASS == Pass::Insert ? __ldcg(&job.slots[slot]) : __ldca(&job.slots[slot]);
      if (probe.is_key_of(job, owner(entry))) return {slot, entry};
    }
    return {};
  }

  DEVICE Match search(bool seeking, const Probe& probe) const {
    Match match = {};
    u32 slab = probe.home(job);
    // The bound is for a damaged table, whose chains may loop.
    for (u32 step = 0; step <= job.pool_size && __any_sync(FULL_WARP, seeking); ++step) {
      const Scan votes = scan(seeking, slab, probe);
      if (!seeking) continue;
      match = confirm(slab, votes.candidates, probe);
      slab = match.entry || votes.empties ? 0 : next(slab);
      seeking = slab != 0;
    }
    return match;
  }

  // Leaves the lowest bid in an entry that holds the key. Any bid is below a settled entry.
  DEVICE Outcome contend(Match match, const Probe& probe, u32 position) const {
    const u32 own = bid(probe, position);
    const Owner rival = owner(match.entry <= own ? match.entry : atomicMin(&job.slots[match.slot], own));
    return rival.is_position ? Outcome::repeat(rival.index) : Outcome::holder(match.slot, rival.index);
  }

  // A warp for each chain.
  template <class Visit>
  DEVICE void for_each_chain(Visit visit) const {
    const u32 warps = thread_count() / WARP_SIZE;
    for (u32 head = thread_id() / WARP_SIZE; head < job.bucket_count; head += warps) visit(head);
  }

  // Closes the gaps that bids leave, and frees the slabs that this empties. For a whole warp.
  DEVICE void compact(u32 head) const {
    const bool is_entry = lane_id() < SLAB_ENTRIES;
    u32 slab = head, last = head, filled = 0;
    for (u32 step = 0; step <= job.pool_size; ++step) {
      const u32 word = read_latest(&job.slots[slab * SLAB_WORDS + lane_id()]);
      const u32 kept = __ballot_sync(FULL_WARP, is_entry && word & SETTLED);
      if (is_entry && word) job.slots[slab * SLAB_WORDS + lane_id()] = 0;
      __syncwarp();
      const u32 place = filled + __popc(kept & lanes_below());
      filled += __popc(kept);
      const bool spills = filled > SLAB_ENTRIES;
      const u32 following = spills ? next(last) : 0;
      if (kept >> lane_id() & 1) {
        const bool fits = place < SLAB_ENTRIES;
        job.slots[fits ? last * SLAB_WORDS + place : following * SLAB_WORDS + place - SLAB_ENTRIES] = word;
      }
      if (spills) {
        last = following;
        filled -= SLAB_ENTRIES;
      }
      slab = next_of(__shfl_sync(FULL_WARP, word, SLAB_ENTRIES));
      if (!slab) break;
    }
    __syncwarp();
    if (lane_id() == 0) {
      while (const u32 emptied = next(last)) {
        atomicAnd(link(last), CHAIN_LOCKED);
        Pool::free(job, emptied);
        last = emptied;
      }
    }
    __syncwarp();
  }
};

}  // namespace slab
