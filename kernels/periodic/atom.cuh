// An atom and its images. src/periodic/lattice.rs is the same on the CPU, and explains it.

#pragma once

using Vector = Array<f64, 3>;
using Basis = Array<Vector, 3>;
using Shift = Array<i32, 3>;

DEVICE Vector operator+(Vector a, Vector b) { return {a[0] + b[0], a[1] + b[1], a[2] + b[2]}; }
DEVICE Vector operator-(Vector a, Vector b) { return {a[0] - b[0], a[1] - b[1], a[2] - b[2]}; }
DEVICE Vector operator*(f64 a, Vector b) { return {a * b[0], a * b[1], a * b[2]}; }
DEVICE f64 dot(Vector a, Vector b) { return a[0] * b[0] + (a[1] * b[1] + a[2] * b[2]); }

template <class T>
DEVICE Vector offset(const Basis& basis, Array<T, 3> shift) {
  return (f64)shift[0] * basis[0] + ((f64)shift[1] * basis[1] + (f64)shift[2] * basis[2]);
}

DEVICE bool is_positive(Shift shift) { return shift[0] != 0 ? shift[0] > 0 : shift[1] != 0 ? shift[1] > 0 : shift[2] > 0; }

// In wide loads, since each lane reads another cache line. Three leave out `images` and what follows.
template <u32 QUARTERS = 3>
DEVICE Atom load_atom(const Atom* from) {
  union {
    uint4 quarters[4];
    Atom atom;
  } copy = {};
#pragma unroll
  for (u32 k = 0; k < QUARTERS; ++k) copy.quarters[k] = __ldg((const uint4*)from + k);
  return copy.atom;
}

DEVICE u32 image_count(const Atom& atom) { return atom.images[0] * atom.images[1] * atom.images[2]; }

__device__ __noinline__ Shift other_image(const Atom* from, const Lattice* lattices, u32 view) {
  const Atom atom = load_atom<4>(from);
  u32 number = (atom.home + view) % image_count(atom), home = atom.home;
  Shift image = {};
#pragma unroll
  for (i32 row = 2; row >= 0; --row) {
    const i32 step = number % atom.images[row] - home % atom.images[row];
    number /= atom.images[row], home /= atom.images[row];
#pragma unroll
    for (u32 axis = 0; axis < 3; ++axis) image[axis] += step * lattices[atom.lattice].reduction[row][axis];
  }
  return image;
}

DEVICE Shift image_of(const Atom* atom, const Lattice* lattices, u32 view) {
  return view == 0 ? Shift{} : other_image(atom, lattices, view);
}

struct Separation {
  Shift shift;
  Vector vector;
};

DEVICE Separation towards(const Atom* from, const Atom* to, const Lattice* lattices, u32 view) {
  const Atom atom = load_atom(from), other = load_atom(to);
  Shift shift = image_of(from, lattices, view);
#pragma unroll
  for (u32 axis = 0; axis < 3; ++axis) shift[axis] += atom.wraps[axis] - other.wraps[axis];
  const Vector apart = other.position - atom.position;
  if ((shift[0] | shift[1] | shift[2]) == 0) return {shift, apart};
  return {shift, apart + offset(lattices[atom.lattice].basis, shift)};
}
