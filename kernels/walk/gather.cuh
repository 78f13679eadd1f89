#pragma once

#include "walk/records.cuh"

DEVICE void write_record(const Gather& gather, u32 slot) {
  const u32 count = gather.records.count;
  if (slot >= count + GROUP || is_shut(gather.gate)) return;
  Record record = {};
  i64 item = 0;
  if (slot < count) {
    const u32 id = gather.ids ? gather.ids[slot] : slot;
    if (id < count) {
      record.point = load_point(gather.points, id);
      item = load_item(gather.points, id);
    }
    const Real nan = __int_as_float(0x7fc00000);
    if (id >= count || !is_finite(record.point)) record.point = {nan, nan, nan};
    record.index = id;
  }
  ((Record*)gather.records.records)[slot] = record;
  if (gather.records.items) gather.records.items[slot] = item;
}
