// The keys that put given queries in bucket order.

#include "bucket_sort/keys.cuh"
#include "walk/query.cuh"

KERNEL(SORT_THREADS) query_keys(Launch launch) {
  write_keys(launch.sink.sort, [&](u32 index) {
    return bucket_of_query(launch.source, given_query(launch.walk, index)) >> launch.sink.shift;
  });
}
