// The count saves as many of its masks of hits as memory allows, which spares the fill most of its
// tests.

#pragma once

#include "walk/task.cuh"

DEVICE u32* saved_mask(const DeviceWalk& walk, const Masks& masks, u32 number) {
  return masks.words + (u64)number * walk.task_count + task_number(walk);
}
