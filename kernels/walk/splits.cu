#include "mailbox.cuh"
#include "walk/scan.cuh"

KERNEL(SCAN_THREADS) sum_row_lengths(SumRows rows) {
  await_previous_kernel();
  deliver(rows.post);
  scan_lengths(rows.scan, [&](u32 row) { return min(rows.lengths[row], rows.cap); });
}
