#include "kernel/cpu/idioms.hpp"

#include <cmath>
#include <numbers>
#include <optional>

#include "kernel/expand.hpp"

namespace tolva::detail::kernel {
namespace {

std::vector<int> count_uses(const Loop& loop) {
  std::vector<int> uses(loop.graph.size());
  for (Id id = 0; id < loop.graph.size(); ++id) {
    for (const Id operand : loop.graph[id].operands()) ++uses[operand];
  }
  for (const Port& port : loop.ports) {
    if (port.role == Role::store) ++uses[port.node];
  }
  for (const Carry& carry : loop.carries) ++uses[carry.next];
  for (const Carry& carry : loop.replayed) ++uses[carry.next];
  return uses;
}

/// Each search gives no_node where it fails, and passes no_node on.
class Matcher {
 public:
  explicit Matcher(const Loop& loop) : graph_(loop.graph), uses_(count_uses(loop)) {}

  /// The z of z * (1 + erf(z / sqrt(2))) / 2, with its three factors in any order.
  Id gelu_argument(Id id) const {
    const Id doubled = dividend(id, 2);
    if (doubled != no_node) {
      return either_way(doubled, Opcode::multiply,
                        [&](Id z, Id gate) { return gated(gate) == z ? z : no_node; });
    }
    return either_way(id, Opcode::multiply, [&](Id first, Id second) {
      if (gated(dividend(second, 2)) == first) return first;
      return gated(second) == dividend(first, 2) ? gated(second) : no_node;
    });
  }

 private:
  bool is(Id id, Opcode op) const { return id != no_node && graph_[id].op == op; }

  /// To the last digit or two of a double, since the type of the computation is not known yet.
  bool equals(Id id, double value) const {
    if (is(id, Opcode::sqrt)) return equals(graph_[id].in[0], value * value);
    return is(id, Opcode::constant) && std::abs(graph_[id].value / value - 1) < 5e-16;
  }

  template <class Search>
  Id either_way(Id id, Opcode op, Search search) const {
    if (!is(id, op)) return no_node;
    const Id found = search(graph_[id].in[0], graph_[id].in[1]);
    return found != no_node ? found : search(graph_[id].in[1], graph_[id].in[0]);
  }

  /// The z of z / divisor, or of z times the reciprocal.
  Id dividend(Id id, double divisor) const {
    if (is(id, Opcode::divide) && equals(graph_[id].in[1], divisor)) return graph_[id].in[0];
    return either_way(id, Opcode::multiply,
                      [&](Id z, Id by) { return equals(by, 1 / divisor) ? z : no_node; });
  }

  /// The z of 1 + erf(z / sqrt(2)), unless that has to be computed for another use anyway.
  Id gated(Id id) const {
    return either_way(id, Opcode::add, [&](Id one, Id erf) {
      if (!graph_.is_constant(one, 1) || !is(erf, Opcode::erf) || uses_[erf] > 1 || uses_[id] > 1)
        return no_node;
      return dividend(graph_[erf].in[0], std::numbers::sqrt2);
    });
  }

  const Graph& graph_;
  std::vector<int> uses_;
};

/// A quotient by a steady divisor becomes a product.
Loop with_reciprocals(const ScheduledLoop& schedule) {
  return rewrite(schedule.loop, [&](Graph& graph, Id id, std::span<const Id> copies) {
    const Node& node = schedule.loop.graph[id];
    if (node.op != Opcode::quotient) return graph.make(node.on(copies));
    const Id dividend = copies[node.in[0]];
    const Id divisor = copies[node.in[1]];
    if (schedule.rates[node.in[1]] >= schedule.rates[node.in[0]])
      return graph.make(Opcode::divide, dividend, divisor);
    const auto [reciprocal, scale] = reciprocal_factors(graph, divisor);
    return graph.make(Opcode::multiply, graph.make(Opcode::multiply, dividend, reciprocal), scale);
  });
}

/// A loop with states stays as it is, since its backward pass has to replay the very bits of the forward one.
Loop with_gelu(const Loop& source) {
  if (!source.carries.empty() || !source.replayed.empty()) return source;
  const Matcher matcher(source);
  return rewrite(source, [&](Graph& graph, Id id, std::span<const Id> copies) {
    const Id found = matcher.gelu_argument(id);
    if (found == no_node) return graph.make(source.graph[id].on(copies));
    const Id z = copies[found];
    const Node sum = graph[z].op == Opcode::add ? graph[z] : Node{Opcode::add, {z, graph.constant(-0.0)}};
    return graph.make(Opcode::gelu_of_sum, sum.in[0], sum.in[1]);
  });
}

/// A function and its slope at one place follow from one tail, which has all the cost. No bit changes.
Loop with_shared_tails(const Loop& source) {
  struct Family {
    Opcode function, slope, tail, function_of_tail, slope_of_tail;
  };
  constexpr std::array<Family, 2> families = {{
      {Opcode::tanh, Opcode::tanh_slope, Opcode::tanh_tail, Opcode::tanh_of_tail, Opcode::tanh_slope_of_tail},
      {Opcode::sigmoid, Opcode::sigmoid_slope, Opcode::sigmoid_tail, Opcode::sigmoid_of_tail,
       Opcode::sigmoid_slope_of_tail},
  }};
  return rewrite(source, [&](Graph& graph, Id id, std::span<const Id> copies) {
    const Node& node = source.graph[id];
    const Id x = node.in[0];
    for (const Family& family : families) {
      if (node.op == family.function && source.graph.has(family.slope, x))
        return graph.make(family.function_of_tail, graph.make(family.tail, copies[x]), copies[x]);
      if (node.op == family.slope && source.graph.has(family.function, x))
        return graph.make(family.slope_of_tail, graph.make(family.tail, copies[x]));
    }
    return graph.make(node.on(copies));
  });
}

/// The instruction for `second` on the result of `first`, if there is one.
std::optional<Opcode> pair_of(Opcode first, Opcode second) {
  if (second != Opcode::add && second != Opcode::multiply) return std::nullopt;
  const bool adds = second == Opcode::add;
  if (first == Opcode::add) return adds ? Opcode::sum_plus : Opcode::sum_times;
  if (first == Opcode::subtract) return adds ? Opcode::difference_plus : Opcode::difference_times;
  if (first == Opcode::multiply) return adds ? Opcode::product_plus : Opcode::product_times;
  return std::nullopt;
}

/// Saves the trip through the cache between two cheap operations. Each still rounds on its own.
Loop with_pairs(const ScheduledLoop& schedule) {
  const Loop& source = schedule.loop;
  const std::vector<int> uses = count_uses(source);
  return rewrite(source, [&](Graph& graph, Id id, std::span<const Id> copies) {
    const Node& node = source.graph[id];
    for (int index = 0; index < arity(node.op); ++index) {
      const Id inner = node.in[index];
      const Node first = graph[copies[inner]];
      const std::optional<Opcode> pair = pair_of(first.op, node.op);
      if (pair && uses[inner] == 1 && schedule.rates[inner] == Rate::per_step)
        return graph.make(*pair, first.in[0], first.in[1], copies[node.in[1 - index]]);
    }
    return graph.make(node.on(copies));
  });
}

}  // namespace

ScheduledLoop with_idioms(const ScheduledLoop& schedule) {
  return ScheduledLoop(with_pairs(ScheduledLoop(with_shared_tails(with_gelu(with_reciprocals(schedule))))));
}

}  // namespace tolva::detail::kernel
