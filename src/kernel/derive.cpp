#include "kernel/derive.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <optional>

#include "kernel/expand.hpp"

namespace tolva::detail::kernel {
namespace {

/// Which products of a derivative take 0 times infinity for 0.
class Absorption {
 public:
  Absorption(const Graph& graph, std::span<const Id> params)
      : graph_(graph), params_(params), absorbing_(find_absorbing(graph)) {}

  /// For a factor in the rule of `node`.
  bool applies(Id node, Id factor) {
    if (!absorbing_[node]) return false;
    while (std::ssize(is_wild_) <= factor) is_wild_.push_back(is_wild(static_cast<Id>(is_wild_.size())));
    return is_wild_[factor];
  }

 private:
  /// Whether a node is made of more than params, constants and comparisons. A select counts, since that may
  /// be how a slope becomes 0.
  bool is_wild(Id id) const {
    const Node& node = graph_[id];
    if (node.op == Opcode::argument) return std::ranges::find(params_, id) == params_.end();
    if (is_comparison(node.op)) return false;
    if (node.op == Opcode::surrogate) return is_wild_[node.in[0]];
    return node.op == Opcode::select ||
           std::ranges::any_of(node.operands(), [&](Id in) -> bool { return is_wild_[in]; });
  }

  const Graph& graph_;
  std::span<const Id> params_;
  std::vector<bool> absorbing_;
  std::vector<bool> is_wild_;
};

/// The chain rule for one node. All values are scalars, so the same rule serves both modes. That of a
/// reduction leaves out the sum over the row, which comes before it in reverse mode and after it in forward
/// mode.
///
/// No rule subtracts nearly equal values, nor has an intermediate that leaves the range long before the slope
/// does. A slope whose own derivative would do either is an operation with a rule of its own.
class Rules {
 public:
  Rules(Graph& graph, Absorption& absorption, Id id)
      : graph_(graph), absorption_(absorption), node_(graph[id]), y_(id) {}

  /// `seed` times the node's derivative by its operand `index`.
  Gradient operator()(int index, Id seed) {
    const auto [a, b, c] = node_.in;
    switch (node_.op) {
      case Opcode::add:
      case Opcode::row_sum:
        return {seed};
      case Opcode::row_max: {
        // Ties share the gradient. In a row with a NaN nothing ties, and all get 0 / 0, as in torch.
        const Id ties = make(Opcode::equal, a, y_);
        return {times(seed, make(Opcode::quotient, ties, make(Opcode::row_sum, ties))),
                graph_.is_false(less(a, y_))};
      }
      case Opcode::subtract:
        return {index == 0 ? seed : negate(seed)};
      case Opcode::multiply_add:
      case Opcode::multiply:
        return {index == 2 ? seed : chain(seed, index == 0 ? b : a)};
      case Opcode::absorbing_multiply:
        return {signed_outside(Opcode::absorbing_multiply, seed, index == 0 ? b : a)};
      case Opcode::divide:
      case Opcode::quotient:
        return {index == 0 ? over(seed, b) : negate(chain(seed, over(y_, b)))};
      case Opcode::pow:
      case Opcode::pow_slope: {
        const double orders = (c == no_node ? 0 : graph_[c].value) + (index == 0 ? 1 : by_exponent);
        return {chain(seed, make(Opcode::pow_slope, a, b, number(orders)))};
      }
      case Opcode::atan2:
        return {index == 0 ? chain(seed, atan2_slope(a, b)) : negate(chain(seed, atan2_slope(b, a)))};
      case Opcode::atan2_slope:
        return {
            chain(seed, index == 0 ? times(times(number(-2), y_), atan2_slope(b, a)) : atan2_mixed(a, b))};
      case Opcode::surrogate:
        return {index == 1 ? seed : no_node};
      case Opcode::with_slope:
        return {index == 0 ? chain(seed, b) : no_node};
      case Opcode::select:
        return index == 0 ? Gradient{} : Gradient{seed, index == 1 ? a : graph_.is_false(a)};
      case Opcode::min:
      case Opcode::max: {
        const Id loses = (node_.op == Opcode::min) == (index == 0) ? less(b, a) : less(a, b);
        return {make(Opcode::select, make(Opcode::equal, a, b), times(seed, number(0.5)), seed),
                graph_.is_false(loses)};
      }
      case Opcode::clamp:
        if (index == 0)
          return {seed, make(Opcode::both, make(Opcode::less_equal, b, a), make(Opcode::less_equal, a, c))};
        return {seed, index == 1 ? make(Opcode::both, less(a, b), less(b, c))
                                 : make(Opcode::either, less(c, a), less(c, b))};
      default:
        return {unary(a, seed)};
    }
  }

 private:
  Id unary(Id x, Id seed) {
    switch (node_.op) {
      case Opcode::negate:
        return negate(seed);
      case Opcode::clamp_finite:
      case Opcode::zero_absorbs:
        return seed;
      case Opcode::abs:
        return chain(seed, graph_.sign(x));
      case Opcode::sqrt:
        return over(seed, make(Opcode::add, y_, y_));
      case Opcode::rsqrt:
        return chain(seed, times(times(times(number(-0.5), y_), y_), y_));
      case Opcode::exp:
        return chain(seed, y_);
      case Opcode::exp2:
        return chain(seed, times(y_, number(std::numbers::ln2)));
      case Opcode::sinh:
        return chain(seed, make(Opcode::cosh, x));
      case Opcode::cosh:
        return chain(seed, make(Opcode::sinh, x));
      case Opcode::expm1:
        return chain(seed, make(Opcode::exp, x));
      case Opcode::log:
        return over(seed, x);
      case Opcode::log2:
        return over(times(seed, number(std::numbers::log2e)), x);
      case Opcode::log1p:
        return over(seed, make(Opcode::add, x, number(1)));
      case Opcode::sin:
        return chain(seed, make(Opcode::cos, x));
      case Opcode::cos:
        return negate(chain(seed, make(Opcode::sin, x)));
      case Opcode::tan:
        return chain(seed, make(Opcode::multiply_add, y_, y_, number(1)));
      case Opcode::softplus:
        return chain(seed, make(Opcode::sigmoid, x));
      case Opcode::sigmoid:
        return chain(seed, make(Opcode::sigmoid_slope, x));
      case Opcode::sigmoid_slope:
        return negate(chain(seed, times(y_, make(Opcode::tanh, times(x, number(0.5))))));
      case Opcode::tanh:
        return chain(seed, make(Opcode::tanh_slope, x));
      case Opcode::tanh_slope:
        return chain(seed, times(times(number(-2), y_), make(Opcode::tanh, x)));
      case Opcode::atan:
        return chain(seed, make(Opcode::atan_slope, x));
      case Opcode::atan_slope:
        return chain(seed, times(times(number(-2), y_), times(y_, make(Opcode::clamp_finite, x))));
      case Opcode::erf:
        return chain(seed, make(Opcode::erf_slope, x));
      case Opcode::erf_slope:
        return chain(seed, times(times(number(-2), y_), make(Opcode::clamp_finite, x)));
      default:
        return no_node;
    }
  }

  Id atan2_slope(Id a, Id b) { return make(Opcode::atan2_slope, a, b); }

  /// (a^2 - b^2) / (a^2 + b^2)^2, as a product of two slopes at the point turned by 45 degrees.
  Id atan2_mixed(Id a, Id b) {
    const Id x = make(Opcode::clamp_finite, a);
    const Id sum = make(Opcode::add, x, b);
    const Id difference = make(Opcode::subtract, x, b);
    const Id first = times(number(4), atan2_slope(sum, difference));
    return times(first, atan2_slope(difference, sum));
  }

  Id make(Opcode op, Id a, Id b = no_node, Id c = no_node) { return graph_.make(op, a, b, c); }
  Id number(double value) { return graph_.constant(value); }
  Id negate(Id a) { return make(Opcode::negate, a); }
  Id less(Id a, Id b) { return make(Opcode::less, a, b); }
  Id times(Id a, Id b) { return signed_outside(Opcode::multiply, a, b); }

  Id chain(Id seed, Id slope) {
    return signed_outside(absorption_.applies(y_, slope) ? Opcode::absorbing_multiply : Opcode::multiply,
                          seed, slope);
  }

  /// Only of a constant is it known that the reciprocal, which is the cheaper, stays in range.
  Id over(Id a, Id b) {
    const bool is_moderate = graph_.is_constant(b) && std::abs(std::log2(std::abs(graph_[b].value))) < 126;
    return is_moderate ? times(a, make(Opcode::divide, number(1), b))
                       : signed_outside(Opcode::quotient, a, b);
  }

  /// Moves the sign of a product or a quotient outwards, where a later sum takes it in.
  Id signed_outside(Opcode op, Id a, Id b) {
    return graph_[a].op == Opcode::negate ? negate(make(op, graph_[a].in[0], b)) : make(op, a, b);
  }

  Graph& graph_;
  Absorption& absorption_;
  Node node_;
  Id y_;
};

Id intersect(Graph& graph, Id outer, Id inner) {
  if (outer == no_node || inner == no_node) return std::max(outer, inner);
  return graph.make(Opcode::both, outer, inner);
}

Id outer(const Graph& graph, Id live) { return graph[live].op == Opcode::both ? graph[live].in[0] : no_node; }

/// The condition that `a` and `b` divide between them, if they are the two sides of one branch.
std::optional<Id> whole_of(Graph& graph, Id a, Id b) {
  if (a == no_node || b == no_node) return std::nullopt;
  const auto opposite = [&](Id x, Id y) { return graph.is_false(x) == y || graph.is_false(y) == x; };
  if (opposite(a, b)) return no_node;
  const Id shared = outer(graph, a);
  if (shared != no_node && shared == outer(graph, b) && opposite(graph[a].in[1], graph[b].in[1]))
    return shared;
  return std::nullopt;
}

/// Where either condition holds, in a form that saves masks.
Id unite(Graph& graph, Id a, Id b) {
  if (a == no_node || b == no_node) return no_node;
  if (a == b || outer(graph, b) == a) return a;
  if (outer(graph, a) == b) return b;
  const std::optional<Id> whole = whole_of(graph, a, b);
  return whole ? *whole : graph.make(Opcode::either, a, b);
}

/// A gradient that passes unchanged through both sides of a branch comes out as one term.
std::vector<Gradient> join_sides(Graph& graph, std::span<const Gradient> parts) {
  std::vector<Gradient> terms;
  for (Gradient part : parts) {
    while (!terms.empty() && terms.back().value == part.value) {
      const std::optional<Id> whole = whole_of(graph, terms.back().live, part.live);
      if (!whole) break;
      part.live = *whole;
      terms.pop_back();
    }
    terms.push_back(part);
  }
  return terms;
}

/// A term is masked only when it leaves the branch it came from.
Gradient sum_terms(Graph& graph, std::span<const Gradient> parts) {
  const std::vector<Gradient> terms = join_sides(graph, parts);
  if (terms.empty()) return {};
  Gradient total{no_node, terms[0].live};
  for (const Gradient& term : terms) total.live = unite(graph, total.live, term.live);
  for (const Gradient& term : terms) {
    total.value = accumulate(graph, total.value, term.live == total.live ? term.value : settle(graph, term));
  }
  return total;
}

/// It counts in all of a row if it does in one element.
Gradient sum_over_row(Graph& graph, Gradient gradient) {
  if (gradient.value == no_node) return {};
  const Id sum = graph.make(Opcode::row_sum, settle(graph, gradient));
  return {sum, gradient.live == no_node ? no_node : graph.make(Opcode::row_any, gradient.live)};
}

}  // namespace

Id settle(Graph& graph, Gradient gradient) {
  const Id zero = graph.constant(0);
  if (gradient.value == no_node) return zero;
  return gradient.live == no_node ? gradient.value
                                  : graph.make(Opcode::select, gradient.live, gradient.value, zero);
}

Id where_result_exists(Graph& graph, const Function& function, std::size_t result) {
  if (!function.reduces() || function.as_wide_as[result] == no_node) return no_node;
  return graph.make(Opcode::has_column, function.as_wide_as[result]);
}

Id accumulate(Graph& graph, Id total, Id term) {
  if (total == no_node) return term;
  const Node node = graph[term];
  if (node.op == Opcode::multiply) return graph.make(Opcode::multiply_add, node.in[0], node.in[1], total);
  return graph.make(Opcode::add, total, term);
}

std::vector<bool> find_absorbing(const Graph& graph) {
  std::vector<bool> absorbing(graph.size());
  for (Id id = graph.size(); id-- > 0;) {
    if (graph[id].op == Opcode::zero_absorbs) absorbing[id] = true;
    if (!absorbing[id]) continue;
    for (const Id operand : graph[id].operands()) absorbing[operand] = true;
  }
  return absorbing;
}

std::vector<Gradient> pull_back(Graph& graph, std::span<const Seed> seeds, std::span<const Id> arguments,
                                std::span<const Id> params) {
  Absorption absorption(graph, params);
  std::vector<std::vector<Gradient>> terms(graph.size());
  for (const Seed& seed : seeds) terms[seed.node].push_back(seed.gradient);
  for (Id id = static_cast<Id>(terms.size()); id-- > 0;) {
    const Node node = graph[id];
    if (terms[id].empty() || arity(node.op) == 0) continue;
    Gradient gradient = sum_terms(graph, terms[id]);
    if (is_reduction(node.op)) gradient = sum_over_row(graph, gradient);
    Rules rules(graph, absorption, id);
    for (int index = 0; index < arity(node.op); ++index) {
      if (graph.is_constant(node.in[index])) continue;
      const Gradient term = rules(index, gradient.value);
      if (term.value == no_node) continue;
      terms[node.in[index]].push_back({term.value, intersect(graph, gradient.live, term.live)});
    }
  }
  std::vector<Gradient> gradients;
  for (const Id argument : arguments) gradients.push_back(sum_terms(graph, terms[argument]));
  return gradients;
}

std::vector<Gradient> push_forward(Graph& graph, std::span<const Seed> seeds, std::span<const Id> results) {
  // Liveness travels forwards too: sqrt(x > 0 ? x : 0) must not turn the constant's zero tangent into NaN.
  Absorption absorption(graph, {});
  std::vector<Gradient> tangents(graph.size());
  for (const Seed& seed : seeds) tangents[seed.node] = seed.gradient;
  for (Id id = 0; id < std::ssize(tangents); ++id) {
    const Node node = graph[id];
    if (arity(node.op) == 0) continue;
    Rules rules(graph, absorption, id);
    std::vector<Gradient> terms;
    for (int index = 0; index < arity(node.op); ++index) {
      const Gradient tangent = tangents[node.in[index]];
      if (tangent.value == no_node) continue;
      const Gradient term = rules(index, tangent.value);
      if (term.value != no_node) terms.push_back({term.value, intersect(graph, tangent.live, term.live)});
    }
    tangents[id] = sum_terms(graph, terms);
    if (is_reduction(node.op)) tangents[id] = sum_over_row(graph, tangents[id]);
  }
  std::vector<Gradient> found;
  for (const Id result : results) found.push_back(tangents[result]);
  return found;
}

}  // namespace tolva::detail::kernel
