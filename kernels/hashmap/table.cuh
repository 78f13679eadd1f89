// The backend of this variant. Whole warps call its `find`, `find_or_defer`, `claim`, `mark` and
// `remove`, lanes with no key included.

#pragma once

#include "hashmap/flat.cuh"
#include "hashmap/slab.cuh"

#if SLAB_BACKEND
using slab::Table;
#else
using flat::Table;
#endif
