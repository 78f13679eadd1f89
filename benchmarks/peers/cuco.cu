// A C interface to cuCollections' static_map, in each probing scheme worth trying.
#include <thrust/iterator/counting_iterator.h>
#include <thrust/iterator/transform_iterator.h>

#include <cuco/static_map.cuh>

using Key = long long;

struct Map {
  virtual ~Map() = default;
  virtual void clear() = 0;
  virtual void insert(const Key* keys, long count, int* values, bool* inserted) = 0;
  virtual void find(const Key* keys, long count, int* values) = 0;
  virtual void find_neighbors(const Key* keys, long count, const Key* offsets, int* values) = 0;
  virtual void erase(const Key* keys, long count) = 0;
};

struct KeyWithPosition {
  const Key* keys;
  __device__ cuco::pair<Key, long long> operator()(long i) const { return {keys[i], i}; }
};

// Fused, so that the 27 keys of a voxel never pass through memory.
struct Neighbor {
  const Key *keys, *offsets;
  __device__ Key operator()(unsigned i) const { return keys[i / 27] + offsets[i % 27]; }
};

template <int GROUP, int BUCKET>
struct StaticMap : Map {
  using Probing = cuco::linear_probing<GROUP, cuco::murmurhash3_fmix_64<Key>>;
  using Table = cuco::static_map<Key, long long, cuco::extent<unsigned>, cuda::thread_scope_device,
                                 cuda::std::equal_to<Key>, Probing,
                                 cuco::cuda_allocator<cuco::pair<Key, long long>>,
                                 cuco::storage<BUCKET>>;
  static constexpr cuco::empty_key<Key> EMPTY{-1};
  static constexpr cuco::empty_value<long long> NO_VALUE{-1};
  std::unique_ptr<Table> table;

  // A map that need not erase is a little faster.
  StaticMap(unsigned slots, bool erases)
      : table(erases ? new Table(slots, EMPTY, NO_VALUE, cuco::erased_key<Key>{-2})
                     : new Table(slots, EMPTY, NO_VALUE)) {}

  void clear() override { table->clear_async(); }

  void insert(const Key* keys, long count, int* values, bool* inserted) override {
    auto pairs = thrust::make_transform_iterator(thrust::counting_iterator<long>(0),
                                                 KeyWithPosition{keys});
    table->insert_and_find_async(pairs, pairs + count, values, inserted);
  }

  void find(const Key* keys, long count, int* values) override {
    table->find_async(keys, keys + count, values);
  }

  void find_neighbors(const Key* keys, long count, const Key* offsets, int* values) override {
    auto sums = thrust::make_transform_iterator(thrust::counting_iterator<unsigned>(0),
                                                Neighbor{keys, offsets});
    table->find_async(sums, sums + 27 * count, values);
  }

  void erase(const Key* keys, long count) override { table->erase_async(keys, keys + count); }
};

extern "C" {

Map* map_create(long scheme, long slots, long erases) {
  switch (scheme) {
    case 0: return new StaticMap<1, 1>(slots, erases);
    case 1: return new StaticMap<1, 2>(slots, erases);
    case 2: return new StaticMap<2, 1>(slots, erases);
    default: return new StaticMap<4, 1>(slots, erases);
  }
}

void map_destroy(Map* map) { delete map; }
void map_clear(Map* map) { map->clear(); }
void map_erase(Map* map, const Key* keys, long count) { map->erase(keys, count); }
void map_find(Map* map, const Key* keys, long count, int* values) { map->find(keys, count, values); }

void map_insert(Map* map, const Key* keys, long count, int* values, bool* inserted) {
  map->insert(keys, count, values, inserted);
}

void map_find_neighbors(Map* map, const Key* keys, long count, const Key* offsets, int* values) {
  map->find_neighbors(keys, count, offsets, values);
}
}
