// Points or voxels, and their keys. The program sets COORDINATE, as `Input::setting` gives it.

#pragma once

constexpr bool IS_INTEGER = COORDINATE >= 2;
using Coordinate = Pick<IS_INTEGER, Pick<COORDINATE == 2, i32, i64>::Type,
                        Pick<COORDINATE == 0, f32, f64>::Type>::Type;

// Parts that the input lacks are zero.
struct alignas(16) Key {
  i32 axes[3], item;

  DEVICE bool operator==(const Key& other) const {
    return (axes[0] == other.axes[0]) & (axes[1] == other.axes[1]) & (axes[2] == other.axes[2]) &
           (item == other.item);
  }

  // Of a row of `coords` and `batch`, which is null without items.
  DEVICE void store(i32* coords, i32* batch, u32 dims, u64 row) const {
#pragma unroll
    for (u32 axis = 0; axis < 3; ++axis) {
      if (axis < dims) coords[row * dims + axis] = axes[axis];
    }
    if (batch) batch[row] = item;
  }

  // Enough for the few keys of a tile, and far fewer instructions.
  DEVICE u32 short_hash() const {
    return axes[0] * 0x9e3779b1u + axes[1] * 0x85ebca6bu + axes[2] * 0xc2b2ae35u +
           item * 0x27d4eb2fu;
  }

  DEVICE u64 hash() const {
    const auto mix = [](u64 hash, u32 low, u32 high) {
      hash = (hash ^ ((u64)high << 32 | low)) * 0x9e3779b97f4a7c15;
      return hash ^ hash >> 32;
    };
    return mix(mix(0, axes[0], axes[1]), axes[2], item) * 0xd6e8feb86659fd93;
  }
};

// Zero on an axis that the input lacks.
DEVICE Coordinate load_coordinate(const DeviceInput& input, u32 row, u32 axis) {
  const Coordinate* given = (const Coordinate*)input.coordinates + (u64)row * input.dims;
  return axis < input.dims ? __ldg(given + axis) : 0;
}

// Zero without a batch.
DEVICE i64 load_item(const DeviceInput& input, u32 row) {
  if (!input.batch) return 0;
  if (input.batch_is_wide) return __ldg((const i64*)input.batch + row);
  return __ldg((const i32*)input.batch + row);
}

// `divisor` is positive.
DEVICE i64 floor_divided(i64 value, i64 divisor) {
  // Division is much faster where both numbers fit 32 bits, which a negative one does not.
  const i64 sign = value >> 63;
  return (i64)((u64)(value ^ sign) / (u64)divisor) ^ sign;
}
