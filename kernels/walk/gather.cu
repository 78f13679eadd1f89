#include "walk/gather.cuh"

KERNEL(GATHER_THREADS) gather_records(Gather gather) {
  await_previous_kernel();
  write_record(gather, thread_id());
}
