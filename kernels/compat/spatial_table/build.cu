#include "bucket_sort/keys.cuh"
#include "compat/spatial_table/layout.cuh"

KERNEL(SORT_THREADS) table_keys(TableKeys table) {
  write_keys(table.sort, [&](u32 row) {
    return buckets_of(table.items, row)
        .of_point(load_point(table.points, row), table.cells_per_unit);
  });
}
