// Point clouds. The program sets REAL_BITS and declares DeviceCloud.

#if REAL_BITS == 32
using Real = f32;
#else
using Real = f64;
#endif

struct Point {
  Real x, y, z;
};

// Axes that the cloud lacks are zero.
DEVICE Point load_point(const DeviceCloud& cloud, u32 index) {
  const Real* given = (const Real*)cloud.coordinates + (u64)index * cloud.dims;
  return {__ldg(given), cloud.dims > 1 ? __ldg(given + 1) : 0, cloud.dims > 2 ? __ldg(given + 2) : 0};
}

DEVICE bool is_finite(Point point) {
  return isfinite(point.x) && isfinite(point.y) && isfinite(point.z);
}
