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

DEVICE bool is_positive(Shift shift) {
  return shift[0] != 0 ? shift[0] > 0 : shift[1] != 0 ? shift[1] > 0 : shift[2] > 0;
}

// Loading an atom is what a pair costs most, since each lane reads another cache line. So this
// takes it 16 bytes at a time, and only as far as is needed: it leaves out `home` and `images`.
DEVICE Atom load_atom(const Atom* from) {
  union {
    uint4 quarters[4];
    Atom atom;
  } copy = {};
  copy.quarters[0] = __ldg((const uint4*)from), copy.quarters[1] = __ldg((const uint4*)from + 1);
  if (copy.atom.is_wrapped) copy.quarters[2] = __ldg((const uint4*)from + 2);
  return copy.atom;
}

// The rest of an atom.
struct Images {
  u32 home;
  Array<u32, 3> along;

  DEVICE explicit Images(const Atom* atom) {
    const uint4 words = __ldg((const uint4*)&atom->home);
    home = words.x, along = {words.y, words.z, words.w};
  }

  DEVICE u32 count() const { return along[0] * along[1] * along[2]; }
};

__device__ __noinline__ Shift other_image(const Atom* atom, const Lattice* lattices, u32 view) {
  const Images images(atom);
  const Lattice& lattice = lattices[__ldg(&atom->lattice)];
  u32 number = images.home + view, home = images.home;
  if (number >= images.count()) number -= images.count();
  Shift image = {};
#pragma unroll
  for (i32 row = 2; row >= 0; --row) {
    const i32 step =
        row == 0 ? number - home : number % images.along[row] - home % images.along[row];
    number /= images.along[row], home /= images.along[row];
#pragma unroll
    for (u32 axis = 0; axis < 3; ++axis) image[axis] += step * __ldg(&lattice.reduction[row][axis]);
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
