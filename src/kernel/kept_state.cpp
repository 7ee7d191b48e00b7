#include "kernel/kept_state.hpp"

#include <algorithm>
#include <vector>

#include "kernel/derive.hpp"

namespace tolva::detail::kernel {
namespace {

Passage passage_through(Opcode op) {
  if (op == Opcode::multiply || op == Opcode::divide) return Passage::scaled;
  const bool selects = op == Opcode::add || op == Opcode::subtract || op == Opcode::select ||
                       op == Opcode::min || op == Opcode::max || op == Opcode::clamp || is_comparison(op);
  return selects ? Passage::selected : Passage::computed;
}

/// The nodes between a gradient and its next value, in order.
std::vector<Id> nodes_between(const Graph& graph, const Carry& gradient) {
  const std::vector<bool> depends = graph.dependents(gradient.node);
  std::vector<bool> needed(graph.size());
  needed[gradient.next] = true;
  std::vector<Id> nodes;
  for (Id id = gradient.next; id > gradient.node; --id) {
    if (!needed[id] || !depends[id]) continue;
    nodes.push_back(id);
    for (const Id operand : graph[id].operands()) needed[operand] = true;
  }
  std::ranges::reverse(nodes);
  return nodes;
}

/// A node of a derivative, on other values for the operands in which it is linear. Those are the terms of a
/// sum, the sides of a select, and the first operand of a product or a quotient. no_node stands for 0.
Id apply_linear(Graph& graph, Node node, std::span<const Id> values) {
  const auto value = [&](int index) { return values[node.in[index]]; };
  const auto negated = [&](Id a) { return a == no_node ? a : graph.make(Opcode::negate, a); };
  const auto plus = [&](Id a, Id b) { return b == no_node ? a : accumulate(graph, a, b); };
  const auto scaled = [&](Opcode op) {
    return value(0) == no_node ? no_node : graph.make(op, value(0), node.in[1]);
  };
  switch (node.op) {
    case Opcode::negate:
      return negated(value(0));
    case Opcode::add:
      return plus(value(0), value(1));
    case Opcode::subtract:
      return plus(value(0), negated(value(1)));
    case Opcode::multiply_add:
      return plus(value(2), scaled(Opcode::multiply));
    case Opcode::select: {
      if (value(1) == no_node && value(2) == no_node) return no_node;
      const Id taken = settle(graph, {value(1)});
      return graph.make(Opcode::select, node.in[0], taken, settle(graph, {value(2)}));
    }
    default:
      return scaled(node.op);
  }
}

}  // namespace

Passage find_passage(const Graph& graph, Id state, Id next) {
  std::vector<Passage> passages(graph.size(), Passage::none);
  passages[state] = Passage::selected;
  for (Id id = state + 1; id <= next; ++id) {
    const Node& node = graph[id];
    Passage passage = Passage::none;
    for (const Id operand : node.operands()) passage = std::max(passage, passages[operand]);
    if (passage == Passage::none) continue;
    if (node.op == Opcode::surrogate && is_comparison(graph[node.in[0]].op)) {
      // The smooth step scales the state too, but that is no leak.
      passage = passages[node.in[0]] >= Passage::scaled ? Passage::leaky_neuron : Passage::computed;
    }
    passages[id] = std::max(passage, passage_through(node.op));
  }
  return passages[next];
}

Id compensate_kept_steps(Loop& loop, const Carry& gradient) {
  Graph& graph = loop.graph;
  const Id zero = graph.constant(0);
  const Id one = graph.constant(1);

  // Each node is its slope times the gradient, plus its offset.
  std::vector<Id> slopes(graph.size(), no_node);
  std::vector<Id> offsets(graph.size());
  for (Id id = 0; id < graph.size(); ++id) offsets[id] = id;
  slopes[gradient.node] = one;
  offsets[gradient.node] = no_node;
  for (const Id id : nodes_between(graph, gradient)) {
    // No single slope describes a step that mixes the elements of a row.
    if (is_reduction(graph[id].op)) return gradient.next;
    slopes[id] = apply_linear(graph, graph[id], slopes);
    offsets[id] = apply_linear(graph, graph[id], offsets);
  }
  const Id slope = slopes[gradient.next];
  const Id offset = offsets[gradient.next];
  if (slope == no_node || offset == no_node || (graph.is_constant(slope) && slope != one))
    return gradient.next;

  const Id lost = graph.argument();
  const Id term = accumulate(graph, lost, offset);
  const Id sum = graph.make(Opcode::add, gradient.node, term);
  const Id slope_if_finite =
      graph.make(Opcode::multiply_add, graph.make(Opcode::subtract, sum, gradient.next), zero, slope);
  const Id is_kept = graph.make(Opcode::equal, slope_if_finite, one);
  const Id error = graph.make(Opcode::subtract, term, graph.make(Opcode::subtract, sum, gradient.node));
  loop.carries.push_back({lost, zero, graph.make(Opcode::select, is_kept, error, zero)});
  return graph.make(Opcode::select, is_kept, sum, gradient.next);
}

}  // namespace tolva::detail::kernel
