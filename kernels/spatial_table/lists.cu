#include "spatial_table/runs.cuh"
#include "search/lists.cu"
