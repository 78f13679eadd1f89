// The C interface between the shim and Rust. src/torch/abi.rs is its other half.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>

namespace spatial_hash {

struct Text {
  const char* data;
  size_t length;
};

enum class ArgumentType : int32_t { None, Tensor, Int, Float, Bool, Str, IntList, FloatList };

struct Argument {
  Text name;
  ArgumentType type;
  int64_t integer;   // Int and Bool; the length of a Str or a list
  double real;       // Float
  const void* data;  // the at::Tensor, or the elements of a Str or a list
};

struct OperatorInfo {
  Text schema;
  bool waits;
};

enum class Failure : int32_t { None, Runtime, OutOfMemory, Index };

// Collects what one call produces. Opaque to Rust.
struct Reply;

struct Request {
  const Argument* arguments;
  size_t count;
  Reply* reply;
};

struct Description {
  void* data;  // null unless the tensor is dense and has memory
  const int64_t* shape;
  size_t rank;
  size_t element_count;
  size_t element_bytes;
  Text dtype_name;
  int32_t dtype;
  int32_t device;  // a CUDA device's index, -1 for the CPU, -2 for any other
  bool contiguous;
  bool is_unique;  // no other handle reaches its memory
};

extern "C" {

// Defined in Rust.
bool spatial_hash_operator_info(size_t index, OperatorInfo* info);
void spatial_hash_call(size_t index, const Request* request);

// Defined in the shim. None of them throws.
void spatial_hash_reply_tensor(Reply* reply, const at::Tensor* tensor) noexcept;
void spatial_hash_reply_failure(Reply* reply, Failure failure, Text message) noexcept;
Description spatial_hash_describe(const at::Tensor* tensor) noexcept;
// Returns null, and the message until this thread's next call, if torch cannot allocate.
at::Tensor* spatial_hash_empty(const int64_t* shape, size_t rank, int32_t dtype, int32_t device,
                               Text* error) noexcept;
// Returns false, and such a message, if the number does not fit the dtype.
bool spatial_hash_fill(const at::Tensor* tensor, bool is_integer, int64_t integer, double real,
                       Text* error) noexcept;
bool spatial_hash_current_stream(int32_t device, void** stream) noexcept;
// Returns false, and such a message, if the host must not wait for a GPU.
bool spatial_hash_announce_wait(Text* error) noexcept;
bool spatial_hash_is_deterministic() noexcept;
}

}  // namespace spatial_hash
