// The program sets VALUE and WIDTH, as `Values::settings` gives them.

#pragma once

#if VALUE == 0
using Value = f32;
using Wide = f64;
#elif VALUE == 1
using Value = f64;
using Wide = f64;
#else
using Value = i64;
using Wide = u64;
#endif

// The channels of a row that one thread takes, in one load.
template <class T>
struct alignas(WIDTH * sizeof(T)) Channels : Array<T, WIDTH> {};

template <class T>
DEVICE Channels<T> load_channels(const void* rows, u64 unit) {
  return ((const Channels<T>*)rows)[unit];
}
