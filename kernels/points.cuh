// Point clouds. The program sets REAL_BITS and declares DeviceCloud.

#pragma once

#if REAL_BITS == 32
using Real = f32;
// The signed integer of a Real's width.
using RealBits = i32;
constexpr Real LARGEST_REAL = 0x1.fffffep127f, REAL_EPSILON = 0x1p-23f;
DEVICE RealBits bits_of(Real value) { return __float_as_int(value); }
DEVICE Real real_of(RealBits bits) { return __int_as_float(bits); }
#else
using Real = f64;
using RealBits = i64;
constexpr Real LARGEST_REAL = 0x1.fffffffffffffp1023, REAL_EPSILON = 0x1p-52;
DEVICE RealBits bits_of(Real value) { return __double_as_longlong(value); }
DEVICE Real real_of(RealBits bits) { return __longlong_as_double(bits); }
#endif

DEVICE Real infinity() { return __int_as_float(0x7f800000); }

struct Point {
  Real x, y, z;
};

// Axes that the cloud lacks are zero.
DEVICE Point load_point(const DeviceCloud& cloud, u32 index) {
  const Real* given = (const Real*)cloud.coordinates + (u64)index * cloud.dims;
  return {__ldg(given), cloud.dims > 1 ? __ldg(given + 1) : 0,
          cloud.dims > 2 ? __ldg(given + 2) : 0};
}

// Zero without a batch.
DEVICE i64 load_item(const DeviceCloud& cloud, u32 index) {
  return cloud.batch ? __ldg(cloud.batch + index) : 0;
}

DEVICE bool is_finite(Point point) {
  return isfinite(point.x) && isfinite(point.y) && isfinite(point.z);
}
