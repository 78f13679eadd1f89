// Lattices, and where an atom lies in one. src/periodic/lattice.rs is the same on the CPU, and
// explains it. Real is float64 here.

#pragma once

#include "points.cuh"

struct Shift {
  i32 x, y, z;

  DEVICE bool is_negative() const { return x != 0 ? x < 0 : y != 0 ? y < 0 : z < 0; }
};

DEVICE Point operator+(Point a, Point b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
DEVICE Point operator-(Point a, Point b) { return {a.x - b.x, a.y - b.y, a.z - b.z}; }
DEVICE Point operator/(Point a, f64 b) { return {a.x / b, a.y / b, a.z / b}; }
DEVICE Point operator*(f64 a, Point b) { return {a * b.x, a * b.y, a * b.z}; }
DEVICE f64 dot(Point a, Point b) { return a.x * b.x + (a.y * b.y + a.z * b.z); }
DEVICE f64 length_of(Point a) { return sqrt(dot(a, a)); }

DEVICE Point cross(Point a, Point b) {
  return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
}

DEVICE const Point* rows_of(const f64* cells, u64 lattice) { return (const Point*)cells + 3 * lattice; }

DEVICE Point offset(const Point* rows, Shift shift) {
  return (f64)shift.x * rows[0] + ((f64)shift.y * rows[1] + (f64)shift.z * rows[2]);
}

DEVICE Point position_of(const Atom& atom) { return {atom.position[0], atom.position[1], atom.position[2]}; }

DEVICE Shift image_of(const Atom& atom, u32 number) {
  if (number == 0) return {};
  i32 steps[3];
#pragma unroll
  for (u32 axis = 0; axis < 3; ++axis) {
    const i32 step = number % atom.images[axis];
    number /= atom.images[axis];
    steps[axis] = step > atom.last_image[axis] ? step - (i32)atom.images[axis] : step;
  }
  return {steps[0], steps[1], steps[2]};
}

struct Separation {
  Shift shift;
  Point vector;
};

DEVICE Separation towards(const Atom& atom, const Atom& other, Shift image, const f64* cells) {
  const Shift shift = {image.x + atom.wraps[0] - other.wraps[0], image.y + atom.wraps[1] - other.wraps[1],
                       image.z + atom.wraps[2] - other.wraps[2]};
  return {shift, (position_of(other) - position_of(atom)) + offset(rows_of(cells, atom.lattice), shift)};
}

struct Lattice {
  const Point* rows;
  Point duals[3];
  f64 lengths[3], reaches[3], longest;

  // Returns a kind of fault, or zero.
  DEVICE u64 load(const WrapAtoms& job, u64 number) {
    rows = rows_of(job.cells, number);
    if (!is_finite(rows[0]) || !is_finite(rows[1]) || !is_finite(rows[2])) return CELL_NOT_FINITE;
    bool periodic[3];
    Point units[3];
#pragma unroll
    for (u32 axis = 0; axis < 3; ++axis) {
      periodic[axis] = job.flags ? job.flags[3 * number + axis] : job.axes >> axis & 1;
      lengths[axis] = periodic[axis] ? length_of(rows[axis]) : 0;
      duals[axis] = units[axis] = rows[axis] / lengths[axis];
    }
    f64 volume = 1, images = 1;
    if (periodic[0] + periodic[1] + periodic[2] > 1) {
      const auto normal = [&](u32 axis) { return cross(units[(axis + 1) % 3], units[(axis + 2) % 3]); };
#pragma unroll
      for (u32 axis = 0; axis < 3; ++axis) {
        if (!periodic[axis]) units[axis] = normal(axis) / length_of(normal(axis));
      }
#pragma unroll
      for (u32 axis = 0; axis < 3; ++axis) duals[axis] = normal(axis);
      volume = dot(units[0], duals[0]);
    }
    longest = job.reach * fabs(volume) * MAX_CUTOFFS;
    bool is_regular = fabs(volume) * MAX_SKEW > 1, is_wide = false;
#pragma unroll
    for (u32 axis = 0; axis < 3; ++axis) {
      duals[axis] = periodic[axis] ? duals[axis] / (volume * lengths[axis]) : Point{};
      reaches[axis] = periodic[axis] ? length_of(duals[axis]) * job.reach : 0;
      is_regular &= is_finite(duals[axis]);
      images *= 2 * ceil(reaches[axis]) + 1;
      is_wide |= (reaches[axis] + 1) * lengths[axis] > longest;
    }
    return !is_regular ? SINGULAR_CELL : images > MAX_IMAGES ? THIN_CELL : is_wide ? WIDE_CELL : 0;
  }

  // Wraps a finite position. Returns a kind of fault, or zero.
  DEVICE u64 wrap(Point& position, u32 number, Atom& atom) const {
    atom = {{position.x, position.y, position.z}, {}, number, {1, 1, 1}, {}};
#pragma unroll
    for (u32 axis = 0; axis < 3; ++axis) {
      if (lengths[axis] == 0) continue;
      const f64 fraction = dot(position, duals[axis]), reach = reaches[axis], wraps = floor(fraction);
      const f64 length = length_of(position) + (fabs(wraps) + reach + 1) * lengths[axis];
      if (!(fabs(wraps) <= MAX_WRAPS && length <= longest)) return FAR_ATOM;
      const i32 first = fmin(ceil(fraction - wraps - reach - 1), 0.0);
      const i32 last = floor(fraction - wraps + reach);
      atom.wraps[axis] = wraps;
      atom.last_image[axis] = last;
      atom.images[axis] = last - first + 1;
    }
    position = position - offset(rows, {atom.wraps[0], atom.wraps[1], atom.wraps[2]});
    return 0;
  }
};
