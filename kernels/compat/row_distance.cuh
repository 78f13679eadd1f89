// Distances in the drop-ins' scans. The program sets SQUARED.

#pragma once

#include "matrix.cuh"

// The bits of a distance are ordered as it is.
using Key = Pick<REAL_BITS == 32, u32, u64>::Type;
constexpr Key NO_KEY = ~(Key)0;

DEVICE Real term(Real offset) { return SQUARED ? offset * offset : abs(offset); }

DEVICE Real not_a_number() { return real_of(NO_KEY >> 1); }

// In a slot that has no neighbour.
DEVICE Key padding(bool query_is_finite) { return query_is_finite ? 0 : bits_of(not_a_number()); }
