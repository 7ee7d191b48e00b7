#include "kernel/loop.hpp"

#include <algorithm>

#include "kernel/expand.hpp"

namespace tolva::detail::kernel {
namespace {

constexpr std::array carry_lists = {&Loop::carries, &Loop::replayed, &Loop::totals};

/// Which nodes the results depend on, through earlier steps too.
std::vector<bool> find_needed(const Loop& loop) {
  std::vector<Id> pending;
  for (const Port& port : loop.ports) {
    if (is_written(port.role)) pending.push_back(port.node);
  }
  std::vector<const Carry*> carry_of(loop.graph.size());
  for (const auto list : carry_lists) {
    for (const Carry& carry : loop.*list) carry_of[carry.node] = &carry;
  }
  std::vector<bool> needed(loop.graph.size());
  while (!pending.empty()) {
    const Id id = pending.back();
    pending.pop_back();
    if (needed[id]) continue;
    needed[id] = true;
    const Node& node = loop.graph[id];
    const auto operands = node.op == Opcode::surrogate ? node.operands().first(1) : node.operands();
    for (const Id operand : operands) pending.push_back(operand);
    if (carry_of[id] == nullptr) continue;
    pending.push_back(carry_of[id]->initial);
    pending.push_back(carry_of[id]->next);
  }
  return needed;
}

std::vector<Rate> find_rates(const Loop& loop) {
  std::vector<Rate> rates(loop.graph.size(), Rate::uniform);
  for (Id id = 0; id < loop.graph.size(); ++id) {
    if (loop.graph[id].op == Opcode::argument) rates[id] = Rate::per_step;
    if (is_row_operation(loop.graph[id].op)) rates[id] = Rate::per_element;
  }
  for (const Port& port : loop.ports) {
    if (port.node == no_node || port.role > Role::fixed) continue;
    rates[port.node] = port.role == Role::scalar ? Rate::uniform : Rate::per_element;
  }
  for (Id id = 0; id < loop.graph.size(); ++id) {
    for (const Id operand : loop.graph[id].operands()) rates[id] = std::max(rates[id], rates[operand]);
  }
  return rates;
}

Loop lower(const Loop& source) {
  return rewrite(source, [&](Graph& graph, Id id, std::span<const Id> copies) {
    return expand(graph, source.graph[id].on(copies));
  });
}

/// The operations of one step that `results` need.
std::vector<Id> operations_for(const Graph& graph, const std::vector<Rate>& rates,
                               const std::vector<Id>& results) {
  std::vector<bool> needed(graph.size());
  for (const Id result : results) needed[result] = true;
  std::vector<Id> operations;
  for (Id id = graph.size(); id-- > 0;) {
    if (!needed[id] || rates[id] != Rate::per_step || graph[id].op == Opcode::argument) continue;
    operations.push_back(id);
    for (const Id operand : graph[id].operands()) needed[operand] = true;
  }
  std::ranges::reverse(operations);
  return operations;
}

}  // namespace

Loop rewrite(const Loop& source, FunctionRef<Id(Graph&, Id, std::span<const Id>)> make) {
  Loop loop{
      .backward = source.backward, .counts_down = source.counts_down, .narrow_ports = source.narrow_ports};
  const std::vector<bool> needed = find_needed(source);
  std::vector<Id> copies(source.graph.size(), no_node);
  for (Id id = 0; id < source.graph.size(); ++id) {
    if (!needed[id]) continue;
    const Node& node = source.graph[id];
    if (node.op == Opcode::surrogate) {
      copies[id] = copies[node.in[0]];  // Its second operand has not been copied.
      continue;
    }
    copies[id] = node.op == Opcode::argument   ? loop.graph.argument()
                 : node.op == Opcode::constant ? loop.graph.constant(node.value)
                                               : make(loop.graph, id, copies);
  }
  if (source.clock != no_node) loop.clock = copies[source.clock];
  for (const Port& port : source.ports) {
    loop.ports.push_back({port.role, port.node == no_node ? no_node : copies[port.node]});
  }
  for (const auto list : carry_lists) {
    for (const Carry& carry : source.*list) {
      if (needed[carry.node])
        (loop.*list).push_back({copies[carry.node], copies[carry.initial], copies[carry.next]});
    }
  }
  return loop;
}

// Stripping a surrogate can let further nodes fold, and a second pass drops what that leaves unused.
ScheduledLoop::ScheduledLoop(const Loop& source) : loop(lower(lower(source))), rates(find_rates(loop)) {
  for (Id id = 0; id < loop.graph.size(); ++id) {
    if (rates[id] != Rate::per_step && loop.graph[id].op != Opcode::argument) setup.push_back(id);
  }
  std::vector<Id> results;
  for (const Carry& carry : loop.replayed) results.push_back(carry.next);
  replay = operations_for(loop.graph, rates, results);
  results.clear();
  for (const Carry& carry : loop.carries) results.push_back(carry.next);
  for (const Port& port : loop.ports) {
    if (port.role == Role::store) results.push_back(port.node);
  }
  step = operations_for(loop.graph, rates, results);
}

}  // namespace tolva::detail::kernel
