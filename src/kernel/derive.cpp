#include "kernel/derive.hpp"

#include <algorithm>
#include <numbers>

namespace tolva::detail::kernel {
namespace {

/// The chain rule for one node. All values are scalars, so the same rule serves both modes.
class Rules {
 public:
  Rules(Graph& graph, Id id) : graph_(graph), node_(graph[id]), y_(id) {}

  /// `seed` times the node's derivative by its operand `index`.
  Gradient operator()(int index, Id seed) {
    const auto [a, b, c] = node_.in;
    switch (node_.op) {
      case Op::add:
        return {seed};
      case Op::subtract:
        return {index == 0 ? seed : negate(seed)};
      case Op::multiply_add:
      case Op::multiply:
        return {index == 2 ? seed : times(seed, index == 0 ? b : a)};
      case Op::divide: {
        const Id scaled = times(seed, over(number(1), b));
        return {index == 0 ? scaled : negate(times(scaled, y_))};
      }
      case Op::pow:
        return power(index, seed);
      case Op::surrogate:
        return {index == 1 ? seed : no_node};
      case Op::select:
        return index == 0 ? Gradient{} : Gradient{seed, index == 1 ? a : graph_.is_false(a)};
      case Op::min:
      case Op::max: {
        const Id loses = (node_.op == Op::min) == (index == 0) ? less(b, a) : less(a, b);
        return {make(Op::select, make(Op::equal, a, b), times(seed, number(0.5)), seed),
                graph_.is_false(loses)};
      }
      case Op::clamp:
        if (index == 0) return {seed, make(Op::both, make(Op::less_equal, b, a), make(Op::less_equal, a, c))};
        return {seed, index == 1 ? make(Op::both, less(a, b), less(b, c))
                                 : make(Op::either, less(c, a), less(c, b))};
      default:
        return {unary(a, seed)};
    }
  }

 private:
  Id unary(Id x, Id seed) {
    const Id one = number(1);
    switch (node_.op) {
      case Op::negate:
        return negate(seed);
      case Op::abs: {
        const Id zero = number(0);
        const Id positive = less(zero, x);
        return times(seed, make(Op::subtract, positive, less(x, zero)));
      }
      case Op::sqrt:
        return over(seed, make(Op::add, y_, y_));
      case Op::rsqrt: {
        const Id cube = times(times(y_, y_), y_);
        return times(seed, times(number(-0.5), cube));
      }
      case Op::exp:
        return times(seed, y_);
      case Op::expm1:
        return times(seed, make(Op::add, y_, one));
      case Op::log:
        return over(seed, x);
      case Op::log1p:
        return over(seed, make(Op::add, x, one));
      case Op::sin:
        return times(seed, make(Op::cos, x));
      case Op::cos:
        return negate(times(seed, make(Op::sin, x)));
      case Op::atan:
        return over(seed, make(Op::multiply_add, x, x, one));
      case Op::tanh:
        return times(seed, make(Op::subtract, one, times(y_, y_)));
      case Op::erf: {
        const Id bell = make(Op::exp, negate(times(x, x)));
        return times(seed, times(number(2 * std::numbers::inv_sqrtpi), bell));
      }
      case Op::sigmoid:
        return times(seed, times(y_, make(Op::subtract, one, y_)));
      default:
        return no_node;
    }
  }

  Gradient power(int index, Id seed) {
    const Id base = node_.in[0];
    const Id exponent = node_.in[1];
    const Id zero = number(0);
    if (index == 0) {
      const Id lowered = make(Op::pow, base, make(Op::subtract, exponent, number(1)));
      const Id value = times(seed, times(exponent, lowered));
      return {value, graph_.is_constant(exponent) ? no_node : make(Op::not_equal, exponent, zero)};
    }
    const Id at_zero = graph_.is_false(base);
    const Id flat = make(Op::both, at_zero, make(Op::less_equal, zero, exponent));
    return {times(seed, times(y_, make(Op::log, base))), graph_.is_false(flat)};
  }

  Id make(Op op, Id a, Id b = no_node, Id c = no_node) { return graph_.make(op, a, b, c); }
  Id number(double value) { return graph_.constant(value); }
  Id negate(Id a) { return make(Op::negate, a); }
  Id over(Id a, Id b) { return make(Op::divide, a, b); }
  Id less(Id a, Id b) { return make(Op::less, a, b); }

  /// Moves a sign outwards, where a later sum absorbs it.
  Id times(Id a, Id b) {
    if (graph_[a].op == Op::negate) return negate(times(graph_[a].in[0], b));
    return make(Op::multiply, a, b);
  }

  Graph& graph_;
  Node node_;
  Id y_;
};

Id intersect(Graph& graph, Id outer, Id inner) {
  if (outer == no_node || inner == no_node) return std::max(outer, inner);
  return graph.make(Op::both, outer, inner);
}

/// Where either condition holds. It sees that the two sides of a branch make a whole, to save masks.
Id unite(Graph& graph, Id a, Id b) {
  if (a == no_node || b == no_node) return no_node;
  const auto outer = [&](Id id) { return graph[id].op == Op::both ? graph[id].in[0] : no_node; };
  const auto inner = [&](Id id) { return graph[id].op == Op::both ? graph[id].in[1] : id; };
  if (a == b || outer(b) == a) return a;
  if (outer(a) == b) return b;
  const bool opposite = graph.is_false(inner(a)) == inner(b) || graph.is_false(inner(b)) == inner(a);
  return opposite && outer(a) == outer(b) ? outer(a) : graph.make(Op::either, a, b);
}

/// A term is masked only when it leaves the branch it came from.
Gradient sum_terms(Graph& graph, std::span<const Gradient> terms) {
  if (terms.empty()) return {};
  Gradient total{no_node, terms[0].live};
  for (const Gradient& term : terms) total.live = unite(graph, total.live, term.live);
  for (const Gradient& term : terms) {
    total.value = accumulate(graph, total.value, term.live == total.live ? term.value : settle(graph, term));
  }
  return total;
}

}  // namespace

Id settle(Graph& graph, Gradient gradient) {
  const Id zero = graph.constant(0);
  if (gradient.value == no_node) return zero;
  return gradient.live == no_node ? gradient.value
                                  : graph.make(Op::select, gradient.live, gradient.value, zero);
}

Id accumulate(Graph& graph, Id total, Id term) {
  if (total == no_node) return term;
  const Node node = graph[term];
  if (node.op == Op::multiply) return graph.make(Op::multiply_add, node.in[0], node.in[1], total);
  return graph.make(Op::add, total, term);
}

std::vector<Gradient> pull_back(Graph& graph, std::span<const Seed> seeds, std::span<const Id> arguments) {
  std::vector<std::vector<Gradient>> terms(graph.size());
  for (const Seed& seed : seeds) terms[seed.node].push_back(seed.gradient);
  for (Id id = static_cast<Id>(terms.size()); id-- > 0;) {
    const Node node = graph[id];
    if (terms[id].empty() || arity(node.op) == 0) continue;
    const Gradient gradient = sum_terms(graph, terms[id]);
    Rules rules(graph, id);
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

std::vector<Id> push_forward(Graph& graph, std::span<const Seed> seeds, std::span<const Id> results) {
  // Liveness travels forwards too: sqrt(x > 0 ? x : 0) must not turn the constant's zero tangent into NaN.
  std::vector<Gradient> tangents(graph.size());
  for (const Seed& seed : seeds) tangents[seed.node] = seed.gradient;
  for (Id id = 0; id < std::ssize(tangents); ++id) {
    const Node node = graph[id];
    if (arity(node.op) == 0) continue;
    Rules rules(graph, id);
    std::vector<Gradient> terms;
    for (int index = 0; index < arity(node.op); ++index) {
      const Gradient tangent = tangents[node.in[index]];
      if (tangent.value == no_node) continue;
      const Gradient term = rules(index, tangent.value);
      if (term.value != no_node) terms.push_back({term.value, intersect(graph, tangent.live, term.live)});
    }
    tangents[id] = sum_terms(graph, terms);
  }
  std::vector<Id> settled;
  for (const Id result : results) settled.push_back(settle(graph, tangents[result]));
  return settled;
}

}  // namespace tolva::detail::kernel
