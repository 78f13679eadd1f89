// Plain space, which has no test of its own. See walk/visit.cuh.

#pragma once

#include "walk/one_view.cuh"

DEVICE bool confirm(const DeviceWalk&, const Space&, const Query&, const Record&) { return true; }
