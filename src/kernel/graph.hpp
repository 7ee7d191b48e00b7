// The one representation of a kernel: pure scalar operations, each after its operands.
#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <string_view>
#include <tuple>
#include <vector>

namespace tolva::detail::kernel {

/// Sorted by the number of operands. A truth value is 0 or 1, and any nonzero operand counts as true.
/// A slope is the derivative of a function, as one operation that stays accurate in the tails.
// clang-format off
enum class Opcode : std::uint8_t {
  argument, constant,
  copy, negate, abs, floor, ceil, round, clamp_finite,
  sqrt, rsqrt, exp, exp2, sinh, cosh, expm1, log, log2, log1p, sin, cos, tan, atan, tanh, erf, sigmoid,
  tanh_slope, sigmoid_slope, softplus, atan_slope, erf_slope, detach, zero_absorbs,
  tanh_tail, sigmoid_tail, tanh_slope_of_tail, sigmoid_slope_of_tail,  // Only in bytecode.
  has_column,  // Whether a result that is as wide as the operand has this column. See rows.hpp.
  row_any, row_sum, row_max,
  row_first, spread, is_first_column,  // Only once the widths are known. The last ignores its operand.
  add, subtract, multiply, divide, less, less_equal, equal, not_equal, both, either, min, max, pow, atan2,
  surrogate, with_slope,
  atan2_slope,         // b / (a^2 + b^2), or 0 where that sum is 0 or infinite.
  quotient,            // A division in derived code, which may round twice.
  absorbing_multiply,  // 0 if either factor is.
  limit_multiply,      // The same, where an infinite factor is no rarity.
  add_error,           // What rounding takes from a sum, or 0 if that sum is not finite. Only in bytecode.
  gelu_of_sum, tanh_of_tail, sigmoid_of_tail,  // Only in bytecode.
  select, multiply_add, pow_slope,
  sum_plus, sum_times, difference_plus, difference_times, product_plus, product_times,  // Only in bytecode.
  clamp,
};
// clang-format on

constexpr bool is_comparison(Opcode op) { return op >= Opcode::less && op <= Opcode::either; }

constexpr bool is_reduction(Opcode op) { return op >= Opcode::row_any && op <= Opcode::row_max; }
constexpr bool gives_one_per_row(Opcode op) { return op >= Opcode::row_any && op <= Opcode::row_first; }
constexpr bool is_row_operation(Opcode op) { return op >= Opcode::row_any && op <= Opcode::is_first_column; }

constexpr int arity(Opcode op) {
  return op >= Opcode::select ? 3 : op >= Opcode::add ? 2 : op >= Opcode::copy ? 1 : 0;
}

std::string_view name(Opcode op);

using Id = std::int32_t;
inline constexpr Id no_node = -1;

struct Node {
  Opcode op = Opcode::constant;
  std::array<Id, 3> in{no_node, no_node, no_node};
  double value = 0;

  std::span<const Id> operands() const { return std::span(in).first(arity(op)); }

  /// The same operation on the counterparts of its operands.
  Node on(std::span<const Id> copies) const {
    Node node = *this;
    for (int index = 0; index < arity(op); ++index) node.in[index] = copies[in[index]];
    return node;
  }
};

/// Equal nodes are made once. No rewrite changes a value's rounding.
class Graph {
 public:
  Id argument();
  Id constant(double value);
  void fix_argument(Id id, double value) { nodes_[id] = {.value = value}; }
  Id make(Opcode op, Id a, Id b = no_node, Id c = no_node);
  Id make(const Node& node) { return make(node.op, node.in[0], node.in[1], node.in[2]); }
  Id is_false(Id a) { return make(Opcode::equal, a, constant(0)); }
  /// 0 for NaN.
  Id sign(Id a);

  const Node& operator[](Id id) const { return nodes_[id]; }
  Id size() const { return static_cast<Id>(nodes_.size()); }
  bool has(Opcode unary, Id a) const { return known_.contains({unary, {a, no_node, no_node}, 0}); }
  bool is_constant(Id id) const { return nodes_[id].op == Opcode::constant; }
  bool is_constant(Id id, double value) const { return is_constant(id) && nodes_[id].value == value; }
  /// For each node, whether it is `source` or is computed from it.
  std::vector<bool> dependents(Id source) const;

 private:
  Id intern(const Node& node);
  Id fold(Opcode op, Id a, Id b);
  Id expand_power(Id base, double exponent);

  std::vector<Node> nodes_;
  std::map<std::tuple<Opcode, std::array<Id, 3>, std::uint64_t>, Id> known_;
};

struct Function {
  Graph graph;
  std::vector<Id> arguments;
  std::vector<Id> results;
  /// The index of a scan's step, if that is used: an argument node that is not among `arguments`.
  Id clock = no_node;
  /// Empty without reductions. With them, each result has the width of its node here, which is part of the
  /// function that the user wrote. A gradient has no_node, since it has the width of its argument.
  std::vector<Id> as_wide_as;

  bool reduces() const { return !as_wide_as.empty(); }
};

}  // namespace tolva::detail::kernel
