// Applies a rule: records a node for the backward pass, and gives the result its tangent.
#include "derivatives.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>

#include <algorithm>

namespace spatial_hash {

const c10::IValue& Operands::operator[](std::string_view name) const {
  const auto found = std::ranges::find(all, name, [](const auto& each) { return each.first; });
  static const c10::IValue none;
  return found == all.end() ? none : found->second;
}

Tensor Operands::tensor(std::string_view name) const {
  const c10::IValue& value = (*this)[name];
  return value.isNone() ? Tensor() : value.toTensor();
}

void Operands::set(std::string_view name, c10::IValue value) {
  std::erase_if(all, [&](const auto& each) { return each.first == name; });
  all.emplace_back(name, std::move(value));
}

namespace {

namespace autograd = torch::autograd;

class Backward final : public autograd::Node {
 public:
  Backward(const Rule& rule, const std::string& name, const Operands& operands)
      : rule_(rule), name_(name) {
    for (const auto& operand : operands.all) {
      if (!operand.second.isTensor()) others_.all.push_back(operand);
    }
    for (const auto saved : rule.saved) {
      const Tensor tensor = operands.tensor(saved);
      // Torch saves no inference tensor, since it cannot tell if one changes.
      const bool must_copy = tensor.defined() && tensor.is_inference();
      saved_.emplace_back(must_copy ? tensor.clone() : tensor, false);
    }
  }

  std::string name() const override { return name_ + "_backward"; }

  void release_variables() override {
    const std::lock_guard lock(mutex_);
    for (auto& saved : saved_) saved.reset_data();
  }

 private:
  Tensors apply(Tensors&& gradients) override {
    Tensors results(rule_.inputs.size());
    if (!gradients[0].defined()) return results;
    Operands operands = others_;
    {
      const std::lock_guard lock(mutex_);
      for (size_t i = 0; i < saved_.size(); ++i) {
        if (Tensor tensor = saved_[i].unpack(); tensor.defined()) {
          operands.set(rule_.saved[i], std::move(tensor));
        }
      }
    }
    const Tensor gradient = gradients[0].is_sparse() ? gradients[0].to_dense() : gradients[0];
    for (size_t i = 0; i < results.size(); ++i) {
      if (task_should_compute_output(i)) results[i] = rule_.backward(operands, gradient, i);
    }
    return results;
  }

  const Rule& rule_;
  const std::string& name_;
  Operands others_;
  std::vector<autograd::SavedVariable> saved_;
};

// Later releases of torch hold a node by another kind of pointer.
template <class Pointer = decltype(autograd::Edge::function), class... Arguments>
Pointer make_backward(Arguments&... arguments) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<autograd::Node>>) {
    // This deleter frees a long chain of nodes without recursion.
    return Pointer(new Backward(arguments...),
                   [](typename Pointer::element_type* node) { deleteNode(node); });
  } else {
    using Made = std::conditional_t<sizeof(Pointer) != 0, Backward, Pointer>;
    return c10::make_intrusive<Made>(arguments...);
  }
}

bool needs_gradient(const Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() && at::GradMode::is_enabled();
}

bool has_tangent(const Tensor& tensor) { return tensor.defined() && tensor._fw_grad(0).defined(); }

class AutogradKernel final : public c10::OperatorKernel {
 public:
  explicit AutogradKernel(const Rule& rule) : rule_(rule) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const c10::FunctionSchema& schema = op.schema();
    const size_t first = stack->size() - schema.arguments().size();
    const auto is_tracked = [](const c10::IValue& value) {
      return value.isTensor() && (needs_gradient(value.toTensor()) || has_tangent(value.toTensor()));
    };
    Operands operands;
    const auto name_stack = [&](const std::vector<c10::Argument>& declared) {
      for (size_t i = 0; i < declared.size(); ++i) {
        operands.all.emplace_back(declared[i].name(), (*stack)[first + i]);
      }
    };
    const bool derives = std::any_of(stack->begin() + first, stack->end(), is_tracked);
    if (derives) name_stack(schema.arguments());
    {
      at::AutoDispatchBelowADInplaceOrView below;
      op.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
    }
    if (!derives) return;
    name_stack(schema.returns());
    if (!rule_.prepare || rule_.prepare(operands)) {
      attach(schema.name(), operands, (*stack)[first + rule_.result].toTensor());
    }
  }

 private:
  void attach(const std::string& name, Operands& operands, const Tensor& result) const {
    Tensors inputs;
    for (const auto input : rule_.inputs) inputs.push_back(operands.tensor(input));
    if (std::ranges::any_of(inputs, needs_gradient)) {
      const auto node = make_backward(rule_, name, operands);
      node->set_next_edges(autograd::collect_next_edges(inputs));
      autograd::set_history(result, node);
    }

    for (size_t i = 0; i < inputs.size(); ++i) {
      if (has_tangent(inputs[i])) operands.set(rule_.inputs[i], inputs[i]._fw_primal(0));
    }
    Tensor sum;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!has_tangent(inputs[i])) continue;
      Tensor tangent = inputs[i]._fw_grad(0).to(inputs[i].scalar_type());
      // Torch's stand-in for zeros has no memory.
      if (tangent._is_zerotensor()) tangent = tangent.clone();
      const Tensor term = rule_.forward(operands, tangent, i).to(result.scalar_type());
      sum = sum.defined() ? sum.add(term) : term;
    }
    if (sum.defined()) result._set_fw_grad(sum, 0, false);
  }

  const Rule& rule_;
};

}  // namespace

torch::CppFunction autograd_kernel(const Rule& rule) {
  return torch::CppFunction::makeFromBoxedFunctor(std::make_unique<AutogradKernel>(rule));
}

}  // namespace spatial_hash
