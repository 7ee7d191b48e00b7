#include "kernel/graph.hpp"

#include <algorithm>
#include <bit>
#include <cmath>

namespace tolva::detail::kernel {
namespace {

bool is_exact_in_float(double value) {
  return std::abs(value) < 0x1p127 && static_cast<float>(value) == value;
}

}  // namespace

std::string_view name(Opcode op) {
  // clang-format off
  constexpr std::array<std::string_view, static_cast<int>(Opcode::clamp) + 1> names = {
      "argument", "constant",
      "copy", "negate", "abs", "floor", "ceil", "round", "clamp_finite",
      "sqrt", "rsqrt", "exp", "exp2", "sinh", "cosh", "expm1", "log", "log2", "log1p", "sin", "cos", "tan",
      "atan", "tanh", "erf", "sigmoid",
      "tanh_slope", "sigmoid_slope", "softplus", "atan_slope", "erf_slope", "detach", "zero_absorbs",
      "tanh_tail", "sigmoid_tail", "tanh_slope_of_tail", "sigmoid_slope_of_tail",
      "has_column", "row_any", "row_sum", "row_max", "row_first", "spread", "is_first_column",
      "add", "subtract", "multiply", "divide", "less", "less_equal", "equal", "not_equal", "both", "either",
      "min", "max", "pow", "atan2", "surrogate", "with_slope", "atan2_slope", "quotient", "absorbing_multiply",
      "limit_multiply", "add_error", "gelu_of_sum", "tanh_of_tail", "sigmoid_of_tail",
      "select", "multiply_add", "pow_slope",
      "sum_plus", "sum_times", "difference_plus", "difference_times", "product_plus", "product_times",
      "clamp"};
  // clang-format on
  return names[static_cast<int>(op)];
}

std::vector<bool> Graph::dependents(Id source) const {
  std::vector<bool> depends(size());
  depends[source] = true;
  for (Id id = source + 1; id < size(); ++id) {
    depends[id] = std::ranges::any_of(nodes_[id].operands(), [&](Id in) -> bool { return depends[in]; });
  }
  return depends;
}

Id Graph::argument() {
  nodes_.push_back({Opcode::argument});
  return size() - 1;
}

Id Graph::constant(double value) { return intern({.value = value}); }

Id Graph::make(Opcode op, Id a, Id b, Id c) {
  if (const Id folded = fold(op, a, b); folded != no_node) return folded;
  if ((op == Opcode::multiply || op == Opcode::divide) && is_constant(b, 1)) return a;
  if (op == Opcode::multiply && is_constant(a, 1)) return b;
  if (op == Opcode::subtract && is_constant(b, 0) && !std::signbit(nodes_[b].value)) return a;
  if (op == Opcode::negate && nodes_[a].op == Opcode::negate) return nodes_[a].in[0];
  if (op == Opcode::add && nodes_[b].op == Opcode::negate) return make(Opcode::subtract, a, nodes_[b].in[0]);
  if (op == Opcode::add && nodes_[a].op == Opcode::negate) return make(Opcode::subtract, b, nodes_[a].in[0]);
  if (op == Opcode::select && (b == c || is_constant(a, 1))) return b;
  if (op == Opcode::select && is_constant(a, 0)) return c;
  if (op == Opcode::select && nodes_[a].op == Opcode::equal && is_constant(nodes_[a].in[1], 0))
    return make(Opcode::select, nodes_[a].in[0], c, b);
  if (op == Opcode::pow && is_constant(b)) {
    if (const Id expanded = expand_power(a, nodes_[b].value); expanded != no_node) return expanded;
  }
  return intern({op, {a, b, c}});
}

Id Graph::sign(Id a) {
  const Id zero = constant(0);
  const Id positive = make(Opcode::less, zero, a);
  return make(Opcode::subtract, positive, make(Opcode::less, a, zero));
}

Id Graph::intern(const Node& node) {
  const auto [entry, is_new] =
      known_.try_emplace({node.op, node.in, std::bit_cast<std::uint64_t>(node.value)}, size());
  if (is_new) nodes_.push_back(node);
  return entry->second;
}

// The compute type is not known yet, so only what float32 holds exactly is worked out.
Id Graph::fold(Opcode op, Id a, Id b) {
  if (!is_constant(a)) return no_node;
  const double x = nodes_[a].value;
  if (op == Opcode::negate) return constant(-x);
  if (op < Opcode::add || op > Opcode::divide || !is_constant(b)) return no_node;
  const double y = nodes_[b].value;
  const double result = op == Opcode::add        ? x + y
                        : op == Opcode::subtract ? x - y
                        : op == Opcode::multiply ? x * y
                                                 : x / y;
  return is_exact_in_float(x) && is_exact_in_float(y) && is_exact_in_float(result) ? constant(result)
                                                                                   : no_node;
}

// The exponents that torch also treats apart.
Id Graph::expand_power(Id base, double exponent) {
  if (exponent == 0) return constant(1);
  if (exponent == 1) return base;
  if (exponent == 2) return make(Opcode::multiply, base, base);
  if (exponent == 3) return make(Opcode::multiply, expand_power(base, 2), base);
  if (exponent == 0.5) return make(Opcode::sqrt, base);
  if (exponent == -0.5) return make(Opcode::rsqrt, base);
  if (exponent == -1) return make(Opcode::divide, constant(1), base);
  return no_node;
}

}  // namespace tolva::detail::kernel
