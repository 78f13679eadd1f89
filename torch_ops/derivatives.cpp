// Applies a rule: records a node for the backward pass, and gives the result its tangent.
#include "derivatives.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include <algorithm>

namespace spatial_hash {

Tensor call(const std::string& name, torch::jit::Stack stack) {
  c10::Dispatcher::singleton()
      .findSchemaOrThrow(("spatial_hash::" + name).c_str(), "")
      .callBoxed(stack);
  return stack[0].toTensor();
}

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

namespace compiled = torch::dynamo::autograd;

Tensors input_gradients(const Rule& rule, const Operands& operands, const Tensor& given,
                        const std::vector<bool>& wanted) {
  Tensors results(wanted.size());
  if (!given.defined()) return results;
  const Tensor gradient = given.is_sparse() ? given.to_dense() : given;
  if (rule.backward_together) return rule.backward_together(operands, gradient, wanted);
  for (size_t i = 0; i < results.size(); ++i) {
    if (wanted[i]) results[i] = rule.backward(operands, gradient, i);
  }
  return results;
}

class Backward final : public autograd::Node {
 public:
  Backward(const Rule& rule, const std::string& name, const Operands& operands)
      : rule_(rule), name_(name) {
    for (const auto& operand : operands.all) {
      const c10::IValue& value = operand.second;
      // Only such a rule searches again, and so needs the radius and the periodic axes.
      const bool is_of_search = rule.backward_together && (value.isDouble() || value.isIntList());
      if (value.isInt() || value.isSymInt() || value.isBool() || value.isString() || is_of_search)
        others_.all.push_back(operand);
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

  // Compiled autograd keys its graphs by these, and lets the integers vary.
  void compiled_args(compiled::CompiledNodeArgs& arguments) const override {
    arguments.collect(name_);
    arguments.collect(saved_, false);
    for (const auto& [name, value] : others_.all) {
      arguments.collect(std::string(name));
      if (value.isBool()) arguments.collect(value.toBool());
      else if (value.isString()) arguments.collect(value.toStringRef());
      else if (value.isDouble()) arguments.collect(value.toDouble());
      else if (value.isIntList()) arguments.collect(value.toIntVector());
      else arguments.collect(value);
    }
  }

  // Gives compiled autograd the backward pass as a function of the tensors and the integers.
  Tensors apply_with_saved(const Tensors& gradients, compiled::SwapSavedVariables& swap) override {
    Operands fixed;
    std::vector<std::string_view> names;
    std::vector<c10::IValue> values;
    std::vector<at::TypePtr> types;
    const auto pass = [&](std::string_view name, const c10::IValue& value) {
      names.push_back(name);
      values.push_back(value);
      types.push_back(value.isTensor() ? at::TypePtr(at::TensorType::get())
                                       : at::SymIntType::get());
    };
    for (auto& [name, value] : others_.all) {
      if (!value.isInt() && !value.isSymInt()) {
        fixed.set(name, value);
        continue;
      }
      swap.before(value);
      pass(name, value);
      swap.after(value);
    }
    swap.before(saved_);
    const Operands operands = unpacked();
    for (const auto& [name, value] : operands.all) {
      if (value.isTensor()) pass(name, value);
    }
    swap.after(saved_);

    const auto backward = [&rule = rule_, fixed, names, wanted = wanted()](
                              const Tensors& gradients, const std::vector<c10::IValue>& values) {
      Operands operands = fixed;
      for (size_t i = 0; i < names.size(); ++i) operands.set(names[i], values[i]);
      return input_gradients(rule, operands, gradients[0], wanted);
    };
    const auto& python = compiled::getPyCompilerInterface();
    const std::string bound = python->bind_function(swap.get_py_compiler(), "SpatialHashBackward",
                                                    backward, types, true, true);
    const auto metadata =
        compiled::IValuePacker<std::vector<std::optional<autograd::InputMetadata>>>::pack(
            compiled::get_input_metadata(next_edges()));
    return python->call_function(swap.get_py_compiler(), "apply_functional", bound, gradients,
                                 values, metadata);
  }

 private:
  Tensors apply(Tensors&& gradients) override {
    return input_gradients(rule_, unpacked(), gradients[0], wanted());
  }

  Operands unpacked() {
    const std::lock_guard lock(mutex_);
    Operands operands = others_;
    for (size_t i = 0; i < saved_.size(); ++i) {
      if (Tensor tensor = saved_[i].unpack(); tensor.defined())
        operands.set(rule_.saved[i], std::move(tensor));
    }
    return operands;
  }

  std::vector<bool> wanted() const {
    std::vector<bool> all;
    for (size_t i = 0; i < rule_.inputs.size(); ++i) all.push_back(task_should_compute_output(i));
    return all;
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

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const c10::FunctionSchema& schema = op.schema();
    const size_t first = stack->size() - schema.arguments().size();
    const auto is_tracked = [](const c10::IValue& value) {
      return value.isTensor() &&
             (needs_gradient(value.toTensor()) || has_tangent(value.toTensor()));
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
