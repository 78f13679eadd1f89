// torch-sys 0.24 wraps every operator of torch 2.11, and later releases have removed a few.
// Forced into its C++, this lets those wrappers compile. The library calls none of them.
#pragma once

#include <ATen/core/Tensor.h>

#define REMOVED_OPERATOR(name, ...)                         \
  namespace torch {                                         \
  template <class... Arguments>                             \
  __VA_ARGS__ name(const Arguments&...) {                   \
    throw std::runtime_error("torch has removed " #name);   \
  }                                                         \
  }

#if !__has_include(<ATen/ops/align_as.h>)
// A method cannot be added from outside, so one of the same signature stands in.
#define align_as type_as
REMOVED_OPERATOR(align_tensors, std::vector<at::Tensor>)
#endif

#if !__has_include(<ATen/ops/cholesky.h>)
REMOVED_OPERATOR(cholesky, at::Tensor)
REMOVED_OPERATOR(cholesky_out, at::Tensor)
#endif

#if !__has_include(<ATen/ops/qr.h>)
REMOVED_OPERATOR(qr, std::tuple<at::Tensor, at::Tensor>)
REMOVED_OPERATOR(qr_out, std::tuple<at::Tensor, at::Tensor>)
#endif
