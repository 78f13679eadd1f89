#include "search/cell_runs.cuh"
#include "search/lists.cu"
