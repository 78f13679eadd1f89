// Periodic boxes as the space of a walk: see walk/visit.cuh. src/periodic/space.rs is the same on
// the CPU, and explains it. Real is float64 here.

#pragma once

#include "periodic/atom.cuh"
#include "walk/query.cuh"

DEVICE u64 fault_of(const Space& space) { return *space.fault; }

class Views {
 public:
  DEVICE Views(const Space& space, u32 query)
      : atoms(space.atoms), own(space.queries + query), lattices(space.lattices) {}

  DEVICE u32 count() const {
    const Images images(own);
    return images.count() - (EXCLUDE == EXCLUDE_MIRRORS ? images.home : 0);
  }

  DEVICE void look(u32 view, Query& query) const {
    query.is_lumped = own->is_lumped;
    if (view == 0) return;
    const Shift image = image_of(own, lattices, view);
    const Vector away = offset(lattices[own->lattice].basis, image);
    query.point = {query.point.x - away[0], query.point.y - away[1], query.point.z - away[2]};
    query.view = view;
    query.own_slot = NO_SLOT;
    query.first_slot = 0;
    query.least_index -= is_positive(image);
  }

  DEVICE f64 measure_to(u32 index, u32 view) const {
    const Vector vector = towards(own, atoms + index, lattices, view).vector;
    return dot(vector, vector);
  }

  DEVICE Shift shift_to(u32 index, u32 view) const {
    return towards(own, atoms + index, lattices, view).shift;
  }

  DEVICE i32 shift(u32 view, u32 axis) const {
    const Shift image = image_of(own, lattices, view);
    return axis == 0 ? image[0] : axis == 1 ? image[1] : image[2];
  }

 private:
  const Atom *atoms, *own;
  const Lattice* lattices;
};

DEVICE bool confirm(const DeviceWalk&, const Space& space, const Query& query,
                    const Record& record) {
  f64 cutoff = space.cutoff;
  if (space.type_cutoffs) {
    const u64 ours = space.queries[query.index].kind, theirs = space.atoms[record.index].kind;
    cutoff = min(cutoff, space.type_cutoffs[ours * space.type_count + theirs]);
    const f64 rough = measure(record.point, query.point), inner = cutoff - space.slack,
              outer = cutoff + space.slack;
    if (rough > outer * outer) return false;
    if (inner > 0 && rough < inner * inner) return true;
  }
  return Views(space, query.index).measure_to(record.index, query.view) < cutoff * cutoff;
}
