// Derivatives of the operators. They live here, and not in Python, so that a model run from C++ has
// them. A rule is written with operators that have rules, so it serves every order.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <torch/library.h>

#include <functional>
#include <string_view>

namespace spatial_hash {

using Tensor = at::Tensor;
using Tensors = std::vector<Tensor>;

// The arguments and results of one call, by their names in the schema.
class Operands {
 public:
  const c10::IValue& operator[](std::string_view name) const;
  // Undefined for None.
  Tensor tensor(std::string_view name) const;
  void set(std::string_view name, c10::IValue value);

  std::vector<std::pair<std::string_view, c10::IValue>> all;
};

struct Rule {
  // The arguments that have a derivative, and the number of the result that has one.
  std::vector<std::string_view> inputs;
  size_t result;
  // The tensors that `backward` reads. It has no others.
  std::vector<std::string_view> saved;
  // Adds to the operands, or replaces inputs by what torch derives from them. Returns false if this
  // call has no derivative. May be empty.
  std::function<bool(Operands&)> prepare;
  // The gradient of input `number`.
  std::function<Tensor(const Operands&, const Tensor& gradient, size_t number)> backward;
  // What the tangent of input `number` adds to that of the result.
  std::function<Tensor(const Operands&, const Tensor& tangent, size_t number)> forward;
  // In place of `backward`, where one pass gives all the gradients that are wanted.
  std::function<Tensors(const Operands&, const Tensor& gradient, const std::vector<bool>& wanted)>
      backward_together = {};
};

// The first result of one of our operators.
Tensor call(const std::string& name, torch::jit::Stack stack);

// Those of `_neighbor_reduce` and of its backward operator.
Rule pair_function_rule(bool is_backward);

// Null for an operator that has no derivative.
const Rule* find_rule(std::string_view name);

// The kernel for the Autograd key. Unlike a `torch::autograd::Function`, it serves forward mode and
// `torch.func` too, because it does just what torch's own generated kernels do.
torch::CppFunction autograd_kernel(const Rule& rule);

}  // namespace spatial_hash
