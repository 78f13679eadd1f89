// The derivatives of a user's function over neighbours. Each is one more call with the same
// arguments: src/pair_function differentiates the program.
#include "derivatives.h"

namespace spatial_hash {
namespace {

using Names = std::vector<std::string_view>;

// In the order of the backward operator's result.
const Names fields = {"points", "queries",     "values",  "query_values",
                      "params", "query_cells", "upstream"};

const Names tensors = {
    "points",         "radii",          "queries",      "batch",    "query_batch", "cell",
    "pbc_tensor",     "values",         "query_values", "params",   "query_cells", "integers",
    "query_integers", "integer_params", "winners",      "upstream", "tangent"};

// Those of the backward operator, up to `winners`.
const Names arguments = {"points",   "radius",         "radii",          "queries",
                         "batch",    "query_batch",    "exclude_self",   "cell",
                         "pbc",      "pbc_tensor",     "program",        "reduce",
                         "values",   "query_values",   "params",         "query_cells",
                         "integers", "query_integers", "integer_params", "winners"};

Tensors gradients(const Operands& x, const Tensor& gradient, const std::vector<bool>& wanted) {
  TORCH_CHECK_NOT_IMPLEMENTED(x["tangent"].isNone(), "NeighborReduce has no third derivative");
  std::string flags;
  for (const bool is_wanted : wanted) flags += is_wanted ? '1' : '0';
  flags.resize(fields.size(), '0');
  torch::jit::Stack stack;
  for (const auto name : arguments) stack.push_back(x[name]);
  if (x["upstream"].isNone())
    torch::jit::push(stack, gradient, flags, c10::IValue(), c10::IValue());
  else
    torch::jit::push(stack, x["upstream"], x["wanted"], gradient, flags);
  const Tensor all = call("_neighbor_reduce_backward", std::move(stack));

  Tensors results(wanted.size());
  c10::SymInt start = 0;
  for (size_t i = 0; i < fields.size(); ++i) {
    if (flags[i] == '0') continue;
    const Tensor input = x.tensor(fields[i]);
    results[i] =
        all.slice_symint(0, start, start + input.sym_numel()).view_symint(input.sym_sizes());
    start += input.sym_numel();
  }
  return results;
}

}  // namespace

Rule pair_function_rule(bool is_backward) {
  Names inputs(fields.begin(), fields.end() - !is_backward);
  if (is_backward) inputs.push_back("tangent");
  const auto forward = [](const Operands&, const Tensor&, size_t) -> Tensor {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "NeighborReduce has no forward-mode derivative");
  };
  return {inputs, 0, tensors, {}, {}, forward, gradients};
}

}  // namespace spatial_hash
