// The rows of a sink that keeps the first neighbours of each query. Its argument has them as
// `rows`. src/walk/keeping.rs explains how sinks take turns at them.

#pragma once

#include "walk/neighbor.cuh"

constexpr bool RAGGED = OPTION & OPTION_RAGGED;

struct Row {
  static constexpr bool WIDENS = (OPTION & OPTION_INT64) && !HAS_VIEWS;
  using Stored = Pick<WIDENS, i64, Entry>::Type;

  Stored* entries;
  Real* measures;
  Views views;

  DEVICE Row(const Launch& launch, u32 query) : views(launch.space, query) {
    const KeptRows& rows = launch.sink.rows;
    const u64 start = RAGGED ? rows.row_splits[query] : (u64)query * rows.k;
    entries = (Stored*)rows.entries + start;
    measures = (Real*)rows.distances + start;
  }

  DEVICE Neighbor get(u32 i) const { return {RAGGED ? 0 : measures[i], (Entry)entries[i]}; }

  DEVICE void set(u32 i, Neighbor neighbor) const {
    if (!RAGGED) measures[i] = neighbor.measure;
    entries[i] = WIDENS ? (Stored)(i32)neighbor.entry : (Stored)neighbor.entry;
  }

  // With its distance in the place of its measure.
  DEVICE void report(const KeptRows& rows, u32 i, Neighbor neighbor) const {
    set(i, {reported(rows.report, neighbor.measure), neighbor.entry});
  }
};

DEVICE u32 row_length(const KeptRows& rows, u32 query) {
  return RAGGED ? rows.row_splits[query + 1] - rows.row_splits[query] : rows.k;
}

// The neighbours that tell all about a row: those it keeps or counts, and one that truncates it.
DEVICE u32 needed_for(const KeptRows& rows, u32 length) {
  return RAGGED ? length : max(rows.most_counted, length + 1);
}

DEVICE void skip_unless_open(const KeptRows& rows, Query& query) {
  if (query.exists && rows.gate.word && rows.counts[query.index] != OPEN_ROW) {
    query.exists = query.is_active = false;
  }
}

DEVICE void leave_open(const KeptRows& rows, Query& query) {
  rows.counts[query.index] = OPEN_ROW;
  if (!*rows.is_any_open) *rows.is_any_open = 1;
  query.exists = query.is_active = false;
}

DEVICE void close_row(const KeptRows& rows, u32 query, u32 found) {
  rows.counts[query] = min(found, rows.most_counted);
  if (!RAGGED) rows.truncated[query] = found > rows.k;
}
