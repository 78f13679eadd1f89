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

enum class Failure : int32_t { None, Runtime, OutOfMemory };

// Collects what one call produces. Opaque to Rust.
struct Reply;

struct ElementType {
  int32_t code;
  size_t size;
  Text name;
};

extern "C" {

// Defined in Rust.
bool spatial_hash_operator_info(size_t index, OperatorInfo* info);
void spatial_hash_call(size_t index, const Argument* arguments, size_t count, Reply* reply);

// Defined in the shim. None of them throws.
void spatial_hash_reply_tensor(Reply* reply, const at::Tensor* tensor) noexcept;
void spatial_hash_reply_failure(Reply* reply, Failure failure, Text message) noexcept;
ElementType spatial_hash_element_type(const at::Tensor* tensor) noexcept;
bool spatial_hash_current_stream(int32_t device, void** stream) noexcept;
}

}  // namespace spatial_hash
