// The rule of each operator that has a derivative. First derivatives are kernels of ours. Those of
// the pairs' backward passes are formulas, which hold a value for each pair.
#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

#include <map>

#include "derivatives.h"

namespace spatial_hash {
namespace {

using c10::IValue;
const IValue none;

Tensor gather(const Tensor& values, const IValue& index) {
  return call("_gather", {values, index, 0, false});
}

// The kernels compute half types in float32.
Tensor widened(const Tensor& tensor) {
  return tensor.scalar_type() == at::kDouble ? tensor : tensor.to(at::kFloat);
}

// Keeps the number of rows of an input that is not saved.
auto remember_rows(const char* input) {
  return [=](Operands& x) {
    x.set("rows", x.tensor(input).sym_size(0));
    return true;
  };
}

// Moving values.

Tensor gather_backward(const Operands& x, const Tensor& gradient, size_t) {
  if (gradient.is_complex()) {
    return at::view_as_complex(gather_backward(x, at::view_as_real(gradient.resolve_conj()), 0));
  }
  const Tensor index = x.tensor("index").unsqueeze(-1);
  return call("_gather_sum_transposed", {widened(gradient), index, none, none, x["rows"]});
}

// Callers reuse their index before the backward pass, so it gets a copy. Those of our own lookups,
// which are not strict, are nobody else's.
bool copy_given_index(Operands& x) {
  if (x["strict"].toBool()) x.set("index", x.tensor("index").clone());
  return remember_rows("values")(x);
}

Tensor scatter_backward(const Operands& x, const Tensor& gradient, size_t) {
  if (x["reduce"].toStringView() == "sum") return gather(gradient, x["index"]);
  return call("_scatter_backward", {gradient, x["index"], x["detail"], x["reduce"]});
}

// What a scatter gives for other values, with each extreme taken from the same position.
Tensor scatter_alike(const Operands& x, const Tensor& values, size_t) {
  const std::string_view reduce = x["reduce"].toStringView();
  const Tensor index = x.tensor("index"), sources = x.tensor("detail");
  if (reduce == "sum" || reduce == "mean")
    return call("_scatter", {values, index, x["size"], x["reduce"]});
  // Position -1 reads a row of zeros.
  auto shape = sources.sym_sizes().vec();
  shape[0] = index.sym_numel();
  const Tensor rows = values.reshape_symint(shape);
  shape[0] = 1;
  return at::cat({rows.new_zeros_symint(shape), rows}).gather(0, sources.to(at::kLong) + 1);
}

Rule voxelize_rule() {
  const auto remember_size = [](Operands& x) {
    x.set("size", x.tensor("counts").sym_size(0));
    return true;
  };
  return {{"features"}, 4, {"index", "detail"}, remember_size, scatter_backward, scatter_alike};
}

Tensor gather_sum(const Operands& x, const IValue& values, const IValue& weights) {
  return call("_gather_sum", {values, x["index"], weights, x["row_splits"]});
}

Tensor transposed(const Operands& x, const IValue& values, const IValue& weights,
                  const IValue& size) {
  return call("_gather_sum_transposed", {values, x["index"], weights, x["row_splits"], size});
}

Tensor pair_dots(const Operands& x, const IValue& values, const IValue& row_values) {
  return call("_pair_dots", {values, x["index"], row_values, x["row_splits"]});
}

// Multilinear weights.

// A corner's weight is a product over the axes, of which each factor is linear in its own.
class Corners {
 public:
  explicit Corners(const Operands& x) {
    const Tensor given = x.tensor("points"), points = given.where(given.isfinite(), 0);
    const int64_t dims = points.size(1);
    const Tensor corners = at::arange(1 << dims, points.options().dtype(at::kInt));
    for (int64_t axis = 0; axis < dims; ++axis) {
      const Tensor column = points.slice(1, axis, axis + 1),
                   above = column - column.detach().floor();
      const Tensor is_above = corners.bitwise_and(1 << (dims - 1 - axis)) != 0;
      factors_.push_back(above.where(is_above, 1 - above));
      signs_.push_back(2 * is_above.to(points.scalar_type()) - 1);
    }
  }

  // How the weights change as the points move; or their slopes along the axis `fixed`, if it is
  // one.
  Tensor changes(const Tensor& moves, size_t fixed = SIZE_MAX) const {
    Tensor sum = factors_[0].new_zeros_symint(factors_[0].sym_sizes());
    for (size_t moved = 0; moved < factors_.size(); ++moved) {
      if (moved == fixed) continue;
      Tensor term = moves.slice(1, moved, moved + 1);
      for (size_t axis = 0; axis < factors_.size(); ++axis) {
        term = term * (axis == moved || axis == fixed ? signs_[axis] : factors_[axis]);
      }
      sum = sum + term;
    }
    return sum;
  }

  // How the gradient in the points changes as they move, given that in the weights.
  Tensor gradient_changes(const Tensor& moves, const Tensor& gradient) const {
    Tensors columns;
    for (size_t axis = 0; axis < factors_.size(); ++axis) {
      columns.push_back((gradient * changes(moves, axis)).sum(1, true));
    }
    return at::cat(columns, 1);
  }

 private:
  Tensors factors_, signs_;
};

Tensor corners_backward(const Operands& x, const Tensor& gradient, size_t) {
  return call("_cell_corners_backward", {gradient, x["points"]});
}

// Distances.

// The two ends of each pair, both -1 in padding.
struct Ends {
  Tensor i, j;

  Tensor differences(const Tensor& points) const { return gather(points, j) - gather(points, i); }

  Tensor differences_backward(const Tensor& gradient, const IValue& size) const {
    return call("_vectors_backward", {gradient, i, j, size});
  }
};

// The pairs of a search, whose queries are the last of its points.
class Distances {
 public:
  explicit Distances(const Operands& x)
      : metric_(x["metric"].toStringView()), squared_(x["squared"].toBool()) {
    const Tensor points = x.tensor("points"), index = x.tensor("index"),
                 splits = x.tensor("row_splits");
    size_ = points.sym_size(0);
    if (splits.defined()) {
      ends_ = {call("_edge_index", {index, splits}).select(0, 1) + (size_ - splits.sym_size(0) + 1),
               index};
    } else {
      const Tensor queries =
          at::arange(index.sym_size(0), index.options()) + (size_ - index.sym_size(0));
      ends_ = {queries.unsqueeze(1).where(index >= 0, -1), index};
    }
    offsets_ = ends_.differences(points);
  }

  // How the distances change as the points move.
  Tensor changes(const Tensor& moves) const {
    return (slopes() * ends_.differences(moves)).sum(-1);
  }

  // How the gradient in the points changes as they move, given that in the distances.
  Tensor gradient_changes(const Tensor& moves, const Tensor& gradient) const {
    return ends_.differences_backward(gradient.unsqueeze(-1) * turns(ends_.differences(moves)),
                                      size_);
  }

 private:
  Tensor slopes() const {
    if (metric_ == "L2") return squared_ ? 2 * offsets_ : offsets_ * inverse_lengths();
    return squared_ ? 2 * signs() * (signs() * offsets_).sum(-1, true) : signs();
  }

  // How the slopes change with the offsets.
  Tensor turns(const Tensor& changes) const {
    if (metric_ != "L2") return (squared_ ? 2 : 0) * signs() * (signs() * changes).sum(-1, true);
    if (squared_) return 2 * changes;
    const Tensor inverses = inverse_lengths(), units = offsets_ * inverses;
    return (changes - units * (units * changes).sum(-1, true)) * inverses;
  }

  // Every derivative of a length is 0 at 0.
  Tensor inverse_lengths() const {
    const Tensor squares = (offsets_ * offsets_).sum(-1, true), is_zero = squares == 0;
    return squares.masked_fill(is_zero, 1).rsqrt().masked_fill(is_zero, 0);
  }

  // The slopes of L1 or Linf. Equal axes share that of Linf.
  Tensor signs() const {
    const Tensor offsets = offsets_.detach();
    if (metric_ == "L1") return offsets.sign();
    const Tensor is_largest = offsets.abs() == offsets.abs().amax(-1, true);
    return offsets.sign() * is_largest / is_largest.sum(-1, true);
  }

  std::string_view metric_;
  bool squared_;
  c10::SymInt size_;
  Ends ends_;
  Tensor offsets_;
};

Tensor distances_backward(const Operands& x, const Tensor& gradient, size_t) {
  return call("_distances_backward",
              {gradient, x["points"], x["index"], x["row_splits"], x["metric"], x["squared"]});
}

// Puts a copy of the points, followed by the queries, in the place of both. Callers move their
// points in place, and a grid overwrites its own, before the backward pass.
bool copy_points(Operands& x) {
  if (x["return_distances"].isBool() && !x["return_distances"].toBool()) return false;
  Tensor points = x.tensor("points");
  const Tensor queries = x.tensor("queries"), index = x.tensor("index");
  if (!queries.defined()) {
    x.set("points", widened(points.clone(at::MemoryFormat::Contiguous)));
    return true;
  }
  // A few queries in a large cloud copy only their neighbours.
  const auto pairs = index.sym_numel().maybe_as_int(), count = points.sym_size(0).maybe_as_int();
  if (pairs && count && *pairs < *count / 8) {
    points = gather(points, index.flatten());
    x.set("index", at::arange(*pairs, index.options()).view(index.sizes()).where(index >= 0, -1));
  }
  x.set("points", at::cat({widened(points), widened(queries)}));
  return true;
}

Rule search_rule() {
  return {
      {"points"},
      2,
      {"points", "index", "row_splits"},
      copy_points,
      distances_backward,
      [](const Operands& x, const Tensor& moves, size_t) { return Distances(x).changes(moves); }};
}

// The drop-ins' scan. Past three columns, its first derivatives are formulas too.

// How each distance changes with its point, `[Q, k, F]`. Padding may hold NaN.
Tensor row_slopes(const Operands& x) {
  const Tensor index = x.tensor("index");
  const Tensor offsets =
      widened(gather(x.tensor("points"), index)) - widened(x.tensor("queries")).unsqueeze(1);
  return (x["squared"].toBool() ? 2 * offsets : offsets.sign()).where(index.unsqueeze(2) >= 0, 0);
}

Tensor rows_backward(const Operands& x, const Tensor& gradient, size_t input) {
  if (!x.tensor("queries").defined()) return distances_backward(x, gradient, 0);
  const Tensor terms = gradient.where(x.tensor("index") >= 0, 0).unsqueeze(2) * row_slopes(x);
  return input == 0 ? gather_backward(x, terms, 0) : -terms.sum(1);
}

Tensor rows_forward(const Operands& x, const Tensor& moves, size_t input) {
  if (!x.tensor("queries").defined()) return Distances(x).changes(moves);
  return (row_slopes(x) * (input == 0 ? gather(moves, x["index"]) : -moves.unsqueeze(1))).sum(2);
}

bool prepare_rows(Operands& x) {
  x.set("squared", x["metric"].toStringView() == "L2");
  if (x.tensor("points").sym_size(1) > 3) return remember_rows("points")(x);
  copy_points(x);
  x.set("queries", none);
  return true;
}

// Pair vectors.

// The row of each pair, and -1 in padding. A matrix has it only by its shape.
Tensor rows_of(const Operands& x) {
  const Tensor index = x.tensor("index");
  if (!index.defined()) return x.tensor("i");
  return at::arange(index.sym_size(0), index.options()).unsqueeze(1).where(index >= 0, -1);
}

// `shifts @ bases[batch[i]]`. Not a matrix product, which autocast and TF32 would round.
Tensor shifted(const Operands& x, const Tensor& bases, size_t) {
  const Tensor batch = x.tensor("batch");
  const Tensor of_pairs =
      batch.defined() ? gather(bases, gather(batch, rows_of(x))) : bases.slice(0, 0, 1);
  return (x.tensor("shifts").unsqueeze(-1) * of_pairs).sum(-2);
}

Tensor cell_backward(const Operands& x, const Tensor& gradient, size_t) {
  return call("_cell_backward", {gradient, rows_of(x), x["shifts"], x["batch"], x["size"]});
}

Ends ends_of(const Operands& x) {
  const Tensor i = rows_of(x), j = x.tensor(x["index"].isNone() ? "j" : "index");
  if (x["first_query"].isNone()) return {i, j};
  return {(i + x["first_query"].toSymInt()).where(i >= 0, -1), j};
}

// Puts the queries after the positions, makes the cell `[B, D, D]`, and keeps the batch of the rows
// only if it selects one.
bool stack_inputs(Operands& x) {
  const Tensor positions = x.tensor("positions"), queries = x.tensor("queries"),
               cell = x.tensor("cell");
  if (queries.defined()) {
    x.set("first_query", positions.sym_size(0));
    x.set("positions", at::cat({widened(positions), widened(queries)}));
  }
  const Tensor batch = x.tensor(queries.defined() ? "query_batch" : "batch");
  const bool selects = cell.defined() && cell.dim() == 3 && batch.defined();
  x.set("batch", selects ? IValue(batch.to(at::kLong, false, true)) : none);
  if (cell.defined()) {
    x.set("cell", cell.dim() == 3 ? cell : cell.unsqueeze(0));
    x.set("size", x.tensor("cell").sym_size(0));
  }
  return remember_rows("positions")(x);
}

Rule vectors_rule(size_t result) {
  return {{"positions", "cell"},
          result,
          {"i", "j", "index", "shifts", "batch"},
          stack_inputs,
          [](const Operands& x, const Tensor& gradient, size_t input) {
            return input == 0 ? ends_of(x).differences_backward(gradient, x["rows"])
                              : cell_backward(x, gradient, 0);
          },
          [](const Operands& x, const Tensor& tangent, size_t input) {
            return input == 0 ? ends_of(x).differences(widened(tangent))
                              : shifted(x, widened(tangent), 0);
          }};
}

std::map<std::string_view, Rule> make_rules() {
  using X = const Operands&;
  using T = const Tensor&;
  return {
      {"_gather",
       {{"values"},
        0,
        {"index"},
        copy_given_index,
        gather_backward,
        [](X x, T tangent, size_t) { return gather(tangent, x["index"]); }}},
      {"_scatter", {{"values"}, 0, {"index", "detail"}, {}, scatter_backward, scatter_alike}},
      {"_voxelize_v2", voxelize_rule()},
      {"_voxelize_fixed", voxelize_rule()},
      {"_scatter_backward",
       {{"values"},
        0,
        {"index", "detail"},
        [](Operands& x) { return x.set("size", x.tensor("values").sym_size(0)), true; },
        scatter_alike,
        scatter_backward}},
      {"_gather_sum",
       {{"values", "weights"},
        0,
        {"values", "weights", "index", "row_splits"},
        remember_rows("values"),
        [](X x, T gradient, size_t input) {
          return input == 0 ? transposed(x, gradient, x["weights"], x["rows"])
                            : pair_dots(x, x["values"], gradient);
        },
        [](X x, T tangent, size_t input) {
          return input == 0 ? gather_sum(x, tangent, x["weights"])
                            : gather_sum(x, x["values"], tangent);
        }}},
      {"_gather_sum_transposed",
       {{"values", "weights"},
        0,
        {"values", "weights", "index", "row_splits"},
        {},
        [](X x, T gradient, size_t input) {
          return input == 0 ? gather_sum(x, gradient, x["weights"])
                            : pair_dots(x, gradient, x["values"]);
        },
        [](X x, T tangent, size_t input) {
          return input == 0 ? transposed(x, tangent, x["weights"], x["size"])
                            : transposed(x, x["values"], tangent, x["size"]);
        }}},
      {"_pair_dots",
       {{"values", "row_values"},
        0,
        {"values", "row_values", "index", "row_splits"},
        remember_rows("values"),
        [](X x, T gradient, size_t input) {
          return input == 0 ? transposed(x, x["row_values"], gradient, x["rows"])
                            : gather_sum(x, x["values"], gradient);
        },
        [](X x, T tangent, size_t input) {
          return input == 0 ? pair_dots(x, tangent, x["row_values"])
                            : pair_dots(x, x["values"], tangent);
        }}},

      {"_cell_corners",
       {{"points"},
        2,
        {"points"},
        {},
        corners_backward,
        [](X x, T moves, size_t) { return Corners(x).changes(moves); }}},
      {"_cell_corners_backward",
       {{"gradient", "points"},
        0,
        {"gradient", "points"},
        {},
        [](X x, T moves, size_t input) {
          return input == 0 ? Corners(x).changes(moves)
                            : Corners(x).gradient_changes(moves, x.tensor("gradient"));
        },
        [](X x, T tangent, size_t input) {
          return input == 0 ? corners_backward(x, tangent, 0)
                            : Corners(x).gradient_changes(tangent, x.tensor("gradient"));
        }}},

      {"_radius_search_v2_coded", search_rule()},
      {"_radius_knn_v2", search_rule()},
      {"_knn_coded", search_rule()},
      {"_neighbor_reduce", pair_function_rule(false)},
      {"_neighbor_reduce_backward", pair_function_rule(true)},
      {"_distances_backward",
       {{"gradient", "points"},
        0,
        {"gradient", "points", "index", "row_splits"},
        {},
        [](X x, T moves, size_t input) {
          return input == 0 ? Distances(x).changes(moves)
                            : Distances(x).gradient_changes(moves, x.tensor("gradient"));
        },
        [](X x, T tangent, size_t input) {
          return input == 0 ? distances_backward(x, tangent, 0)
                            : Distances(x).gradient_changes(tangent, x.tensor("gradient"));
        }}},

      {"_nearest_rows",
       {{"points", "queries"},
        1,
        {"points", "queries", "index"},
        prepare_rows,
        rows_backward,
        rows_forward}},

      {"_neighbor_list_v2", vectors_rule(3)},
      {"_neighbor_matrix", vectors_rule(2)},
      {"_vectors_backward",
       {{"gradient"},
        0,
        {"i", "j"},
        {},
        [](X x, T moves, size_t) { return ends_of(x).differences(moves); },
        [](X x, T tangent, size_t) {
          return ends_of(x).differences_backward(tangent, x["size"]);
        }}},
      {"_cell_backward", {{"gradient"}, 0, {"i", "shifts", "batch"}, {}, shifted, cell_backward}},
  };
}

}  // namespace

const Rule* find_rule(std::string_view name) {
  static const auto rules = make_rules();
  const auto found = rules.find(name);
  return found == rules.end() ? nullptr : &found->second;
}

}  // namespace spatial_hash
