#include "segments/index.cuh"

KERNEL(THREADS) check_entries(DeviceIndex index) { IndexReader{index}[thread_id()]; }
