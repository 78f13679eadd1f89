// Reduces the lattices, and wraps atoms into them. src/periodic/lattice.rs is the same on the CPU,
// and explains it.

#include "periodic/atom.cuh"

DEVICE Vector operator/(Vector a, f64 b) { return 1 / b * a; }
DEVICE f64 length_of(Vector a) { return sqrt(dot(a, a)); }
DEVICE Vector magnitudes(Vector a) { return {fabs(a[0]), fabs(a[1]), fabs(a[2])}; }
DEVICE f64 largest(Vector a) { return fmax(fabs(a[0]), fmax(fabs(a[1]), fabs(a[2]))); }
DEVICE bool is_finite(Vector a) { return isfinite(a[0]) && isfinite(a[1]) && isfinite(a[2]); }

DEVICE Vector cross(Vector a, Vector b) {
  return {a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]};
}

DEVICE Vector load_vector(const void* rows, bool is_double, u32 dims, u64 row) {
  Vector vector = {};
#pragma unroll
  for (u32 axis = 0; axis < 3; ++axis) {
    const u64 element = row * dims + axis;
    if (axis < dims)
      vector[axis] = is_double ? ((const f64*)rows)[element] : ((const f32*)rows)[element];
  }
  return vector;
}

DEVICE void reduce(const Basis& basis, const bool (&periodic)[3], Basis& rows, Basis& reduction) {
  bool changed = true;
  for (u32 round = 0; changed && round < MAX_ROUNDS; ++round) {
    changed = false;
#pragma unroll
    for (u32 a = 0; a < 3; ++a) {
      const u32 b = (a + 1) % 3, c = (a + 2) % 3;
      // One copy of the code, since a lone thread waits for every instruction to load.
#pragma unroll 1
      for (u32 attempt = 0; periodic[a] && attempt < 6; ++attempt) {
        f64 m = attempt < 4 ? 1 : -1, n = attempt % 2 ? -1 : 1;
        if (attempt < 2) {
          const Vector other = attempt == 0 ? rows[b] : rows[c];
          const f64 along = rint(dot(rows[a], other) / dot(other, other));
          m = attempt == 0 ? along : 0, n = attempt == 0 ? 0 : along;
        }
        if ((m != 0 && !periodic[b]) || (n != 0 && !periodic[c])) continue;
        const Vector shorter = rows[a] - m * rows[b] - n * rows[c];
        if (!(64 * dot(shorter, shorter) < 63 * dot(rows[a], rows[a]))) continue;
        const Vector steps = reduction[a] - m * reduction[b] - n * reduction[c];
        if (largest(steps) <= MAX_IMAGE_SHIFT)
          reduction[a] = steps, rows[a] = offset(basis, steps), changed = true;
      }
    }
  }
}

// Returns a kind of fault, or zero.
DEVICE u64 describe(const ReduceLattices& job, u64 number, Lattice& lattice) {
  Basis& basis = lattice.basis;
  bool periodic[3];
#pragma unroll
  for (u32 row = 0; row < 3; ++row) {
    if (job.bases) basis[row] = load_vector(job.bases, job.is_double, 3, 3 * number + row);
    periodic[row] = job.flags ? job.flags[3 * number + row] : job.axes >> row & 1;
  }
  if (!is_finite(basis[0]) || !is_finite(basis[1]) || !is_finite(basis[2])) return BASIS_NOT_FINITE;
  Basis rows = basis, reduction = {{{1, 0, 0}, {0, 1, 0}, {0, 0, 1}}}, units, duals;
  reduce(basis, periodic, rows, reduction);

  Vector given, lengths;
#pragma unroll
  for (u32 row = 0; row < 3; ++row) {
    given[row] = periodic[row] ? length_of(basis[row]) : 0;
    lengths[row] = periodic[row] ? length_of(rows[row]) : 0;
    duals[row] = units[row] = rows[row] / lengths[row];
  }
  f64 volume = 1, images = 1;
  if (periodic[0] + periodic[1] + periodic[2] > 1) {
    const auto normal = [&](u32 row) { return cross(units[(row + 1) % 3], units[(row + 2) % 3]); };
#pragma unroll
    for (u32 row = 0; row < 3; ++row) {
      if (!periodic[row]) units[row] = normal(row) / length_of(normal(row));
    }
#pragma unroll
    for (u32 row = 0; row < 3; ++row) duals[row] = normal(row);
    volume = dot(units[0], duals[0]);
  }
  lattice.longest = job.reach * fabs(volume) * MAX_CUTOFFS;
  lattice.is_lumped = job.may_lump;
  bool is_regular = fabs(volume) * MAX_SKEW > 1, is_wide = false;
  Vector farthest = {};
#pragma unroll
  for (u32 row = 0; row < 3; ++row) {
    lattice.duals[row] = periodic[row] ? duals[row] / (volume * lengths[row]) : Vector{};
    const f64 reach = lattice.reaches[row] =
        periodic[row] ? length_of(lattice.duals[row]) * job.reach : 0;
    const f64 detour = lattice.detours[row] = dot(magnitudes(reduction[row]), given);
#pragma unroll
    for (u32 axis = 0; axis < 3; ++axis) lattice.reduction[row][axis] = reduction[row][axis];
    is_regular &= is_finite(lattice.duals[row]) && !(detour > lengths[row] * MAX_SKEW);
    images *= 2 * ceil(reach) + 1;
    farthest = farthest + ceil(reach) * magnitudes(reduction[row]);
    is_wide |= (reach + 1) * detour > lattice.longest;
    lattice.is_lumped &= row >= job.dims || reach * LUMPED_TENTHS >= 10;
  }
  if (!is_regular) return SINGULAR_BASIS;
  if (images > MAX_IMAGES) return THIN_BOX;
  return largest(farthest) > MAX_IMAGE_SHIFT ? SKEWED_BASIS : is_wide ? WIDE_BOX : 0;
}

KERNEL(THREADS) reduce_each_lattice(ReduceLattices job) {
  admit_next_kernel();
  if (thread_id() == 0) *job.fault = 0;
  if (thread_id() >= job.count) return;
  Lattice lattice = {};
  lattice.fault = describe(job, thread_id(), lattice);
  job.lattices[thread_id()] = lattice;
}

// Of a finite position. Returns a kind of fault, or zero.
DEVICE u64 wrap(const Lattice& lattice, Atom& atom) {
  const f64 distance = length_of(atom.position);
  Vector shift = {}, bound = {};
  atom.images = {1, 1, 1};
  atom.is_lumped = lattice.is_lumped;
#pragma unroll
  for (u32 row = 0; row < 3; ++row) {
    if (lattice.detours[row] == 0) continue;
    const f64 fraction = dot(atom.position, lattice.duals[row]), reach = lattice.reaches[row];
    const f64 wraps = floor(fraction);
    const Vector steps = {(f64)lattice.reduction[row][0], (f64)lattice.reduction[row][1],
                          (f64)lattice.reduction[row][2]};
    shift = shift + wraps * steps;
    bound = bound + magnitudes(wraps * steps);
    const f64 length = distance + (fabs(wraps) + reach + 1) * lattice.detours[row];
    if (!(largest(bound) <= MAX_WRAPS && length <= lattice.longest)) return FAR_ATOM;
    const i32 first = fmin(ceil(fraction - wraps - reach - 1), 0.0);
    atom.images[row] = (i32)floor(fraction - wraps + reach) - first + 1;
    atom.home = atom.home * atom.images[row] - first;
  }
  atom.wraps = {(i32)shift[0], (i32)shift[1], (i32)shift[2]};
  atom.is_wrapped = (atom.wraps[0] | atom.wraps[1] | atom.wraps[2]) != 0;
  return 0;
}

DEVICE void store_vector(f64* rows, u32 dims, u64 row, Vector vector) {
#pragma unroll
  for (u32 axis = 0; axis < 3; ++axis) {
    if (axis < dims) rows[row * dims + axis] = vector[axis];
  }
}

// A thread wraps one atom. It also reports on one lattice and one of the types' cutoffs.
KERNEL(THREADS) wrap_atoms(WrapAtoms job) {
  await_previous_kernel();
  const u32 index = thread_id(), dims = job.positions.dims, types = job.type_count;
  const auto report = [&](u64 kind) {
    if (kind) atomicMax(job.fault, kind | ~index);
    return kind != 0;
  };
  const auto report_atom = [&](u64 kind) { return report(kind ? kind | job.of_queries : 0); };
  if (index < job.lattice_count) report(job.lattices[index].fault);
  if (index < types * types) {
    const f64 cutoff = job.type_cutoffs[index],
              mirrored = job.type_cutoffs[index % types * types + index / types];
    if (!(cutoff >= 0 && cutoff == mirrored)) report(BAD_TYPE_CUTOFF);
  }
  if (index >= job.positions.count) return;

  const u64 number = job.is_per_item ? job.positions.batch[index] : 0,
            kind = job.types ? job.types[index] : 0;
  Atom atom = {load_vector(job.positions.coordinates, job.is_double, dims, index), (u32)number};
  atom.kind = kind;
  Vector wrapped = {__int_as_float(0x7fc00000), 0, 0};
  if (report_atom(number < job.lattice_count ? 0 : NO_LATTICE) ||
      report_atom(job.types && kind >= types ? BAD_TYPE : 0) || job.lattices[number].fault ||
      !is_finite(atom.position) || report_atom(wrap(job.lattices[number], atom))) {
    atom = {};
  } else {
    wrapped = atom.position - offset(job.lattices[number].basis, atom.wraps);
  }
  union {
    Atom atom;
    uint4 quarters[4];
  } copy = {atom};
#pragma unroll
  for (u32 k = 0; k < 4; ++k) ((uint4*)(job.atoms + index))[k] = copy.quarters[k];
  store_vector(job.wrapped, dims, index, wrapped);
  if (job.places) store_vector(job.places, dims, index, atom.is_lumped ? Vector{} : wrapped);
}
