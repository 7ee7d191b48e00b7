#include "kernel/scan_loops.hpp"

#include <algorithm>

#include "kernel/derive.hpp"

namespace tolva::detail::kernel {
namespace {

/// Adds the ports of the arguments and checkpoints, and gives the states.
std::vector<Carry> connect_arguments(const ScanState& scan, const ScanUse& use, Role checkpoint_role,
                                     Loop& loop) {
  const std::size_t first_state = scan.step.arguments.size() - scan.signature.state.size();
  std::vector<Carry> states;
  for (std::size_t index = 0; index < scan.step.arguments.size(); ++index) {
    Id node = scan.step.arguments[index];
    if (index >= first_state) {
      states.push_back(
          {node, loop.graph.argument(), scan.step.results[scan.signature.outputs.size() + states.size()]});
      node = states.back().initial;
    }
    loop.ports.push_back({use.arguments[index], node});
  }
  if (use.checkpoints) {
    for (const Carry& state : states) loop.ports.push_back({checkpoint_role, state.node});
  }
  return states;
}

/// Whether a state that no result depends on could turn its zero gradient into NaN: through a branch, or a
/// function whose derivative can be infinite.
bool has_hazards(const ScanState& scan) {
  const Graph& graph = scan.step.graph;
  const auto params =
      std::span(scan.step.arguments).subspan(scan.signature.inputs.size(), scan.signature.params.size());
  for (Id id = 0; id < graph.size(); ++id) {
    const Op op = graph[id].op;
    if ((op >= Op::sqrt && op <= Op::log1p) || (op >= Op::min && op <= Op::pow) || op == Op::select ||
        op == Op::clamp)
      return true;
    const Id divisor = graph[id].in[1];
    if (op == Op::divide && !graph.is_constant(divisor) && !std::ranges::binary_search(params, divisor))
      return true;
  }
  return false;
}

}  // namespace

Loop forward_loop(const ScanState& scan, const ScanUse& use) {
  Loop loop{scan.step.graph};
  loop.carries = connect_arguments(scan, use, Role::checkpoint, loop);
  const std::size_t outputs = scan.signature.outputs.size();
  for (std::size_t index = 0; index < use.results.size(); ++index) {
    if (!use.results[index]) continue;
    loop.ports.push_back(index < outputs ? Port{Role::store, scan.step.results[index]}
                                         : Port{Role::last, loop.carries[index - outputs].node});
  }
  return loop;
}

Loop backward_loop(const ScanState& scan, const ScanUse& use) {
  Loop loop{.graph = scan.step.graph, .backward = true};
  Graph& graph = loop.graph;
  loop.replayed = connect_arguments(scan, use, Role::restore, loop);
  const auto read = [&](Role role) { return loop.ports.emplace_back(Port{role, graph.argument()}).node; };
  const std::size_t outputs = scan.signature.outputs.size();
  const std::size_t inputs = scan.signature.inputs.size();
  const std::size_t first_state = inputs + scan.signature.params.size();
  const bool tracks_liveness = has_hazards(scan);

  // Each state's gradient is carried backwards, and with it, where that matters, whether it counts at all.
  std::vector<Seed> seeds;
  std::vector<Carry> carried;
  std::vector<Carry> liveness;
  for (std::size_t index = 0; index < use.results.size(); ++index) {
    const bool given = use.results[index] != 0;
    if (index < outputs) {
      if (given) seeds.push_back({scan.step.results[index], {read(Role::stream)}});
      continue;
    }
    const Id initial = given ? read(Role::fixed) : graph.constant(0);
    carried.push_back({graph.argument(), initial});
    if (tracks_liveness) liveness.push_back({graph.argument(), graph.constant(given ? 1 : 0)});
    seeds.push_back(
        {scan.step.results[index], {carried.back().node, tracks_liveness ? liveness.back().node : no_node}});
  }

  const std::vector<Gradient> gradients = pull_back(graph, seeds, scan.step.arguments);
  for (std::size_t index = 0; index < gradients.size(); ++index) {
    const Gradient gradient = gradients[index];
    Port result{Role::store, settle(graph, gradient)};
    if (index >= first_state) {
      Carry& carry = carried[index - first_state];
      loop.carries.push_back({carry.node, carry.initial, result.node});
      if (tracks_liveness) {
        const Id counts =
            gradient.live != no_node ? gradient.live : graph.constant(gradient.value != no_node ? 1 : 0);
        loop.carries.push_back(
            {liveness[index - first_state].node, liveness[index - first_state].initial, counts});
      }
      result = {Role::last, carry.node};
    } else if (index >= inputs) {
      const Id total = graph.argument();
      loop.carries.push_back({total, graph.constant(0), accumulate(graph, total, result.node)});
      result = {Role::last, total};
    }
    if (use.wanted[index]) loop.ports.push_back(result);
  }
  return loop;
}

}  // namespace tolva::detail::kernel
