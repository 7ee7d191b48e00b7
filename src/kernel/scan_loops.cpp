#include "kernel/scan_loops.hpp"

#include <algorithm>
#include <utility>

#include "core/function_ref.hpp"
#include "kernel/call.hpp"
#include "kernel/derive.hpp"
#include "kernel/kept_state.hpp"
#include "kernel/parser.hpp"
#include "kernel/pass.hpp"

namespace tolva::detail::kernel {
namespace {

Loop start_loop(const ScanState& scan, bool backward) {
  return {.graph = scan.step.graph,
          .backward = backward,
          .clock = scan.step.clock,
          .counts_down = scan.signature.reverse};
}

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

std::span<const Id> params_of(const ScanState& scan) {
  return std::span(scan.step.arguments).subspan(scan.signature.inputs.size(), scan.signature.params.size());
}

/// Whether a state that no result depends on could turn its zero gradient into NaN: through a branch, or a
/// function whose derivative can be infinite.
bool has_hazards(const ScanState& scan) {
  const Graph& graph = scan.step.graph;
  const std::vector<bool> absorbing = find_absorbing(graph);
  const bool states_absorb =
      std::ranges::all_of(std::span(scan.step.results).last(scan.signature.state.size()),
                          [&](Id state) -> bool { return absorbing[state]; });
  for (Id id = 0; id < graph.size(); ++id) {
    const Opcode op = graph[id].op;
    const Id divisor = graph[id].in[1];
    if (op == Opcode::sqrt || (op >= Opcode::log && op <= Opcode::log1p) ||
        (op == Opcode::divide && !graph.is_constant(divisor) &&
         !std::ranges::binary_search(params_of(scan), divisor)))
      return true;
    const bool multiplies = (op >= Opcode::rsqrt && op <= Opcode::expm1) ||
                            (op >= Opcode::min && op <= Opcode::atan2) || op == Opcode::select ||
                            op == Opcode::clamp || op == Opcode::row_max;
    if (multiplies && !states_absorb) return true;
  }
  return false;
}

/// A node that is true where the derivative counts.
Id counts(Graph& graph, Gradient gradient) {
  return gradient.live != no_node ? gradient.live : graph.constant(gradient.value != no_node ? 1 : 0);
}

/// A carry that starts at 0, and to which `add` adds a step's terms.
Carry add_sum(Loop& loop, FunctionRef<Id(Id)> add) {
  const Id sum = loop.graph.argument();
  return loop.carries.emplace_back(Carry{sum, loop.graph.constant(0), add(sum)});
}

/// A total that starts as `initial` and takes over the terms of `sum` every few steps.
Id add_total(Loop& loop, Id initial, const Carry& sum) {
  return loop.totals.emplace_back(Carry{loop.graph.argument(), initial, sum.node}).node;
}

Id sum_over_steps(Loop& loop, Id term, bool is_long) {
  const Carry sum = add_sum(loop, [&](Id so_far) { return accumulate(loop.graph, so_far, term); });
  return is_long ? add_total(loop, sum.initial, sum) : sum.node;
}

/// Finds out whether a step only adds to a state's gradient, as it does for a running sum or a constant.
class Increment {
 public:
  /// `live` is the carry that is false only while `gradient` is 0, if there is one.
  Increment(Graph& graph, Id gradient, Id live)
      : graph_(graph), gradient_(gradient), live_(live), depends_(graph.dependents(gradient)) {}

  /// Whether `next` is the gradient plus terms that do not depend on it.
  bool is_found_in(Id next) {
    for (Id id = next; id != gradient_;) {
      const Node node = graph_[id];
      const auto varies = [&](Id in) -> bool { return depends_[in]; };
      if (std::ranges::count_if(node.operands(), varies) != 1) return false;
      const auto index = static_cast<int>(std::ranges::find_if(node.in, varies) - node.in.begin());
      const bool adds = node.op == Opcode::add || (node.op == Opcode::subtract && index == 0) ||
                        (node.op == Opcode::multiply_add && index == 2);
      const bool masks = node.op == Opcode::select && index == 1 && follows_from_live(node.in[0]) &&
                         graph_.is_constant(node.in[2], 0);
      if (!adds && !masks) return false;
      path_.emplace_back(node, index);
      id = node.in[index];
    }
    return true;
  }

  /// `sum` plus the terms that were found.
  Id added_to(Id sum) const {
    for (auto step = path_.rbegin(); step != path_.rend(); ++step) {
      auto [node, index] = *step;
      node.in[index] = sum;
      sum = graph_.make(node);
    }
    return sum;
  }

 private:
  /// Conditions are united one by one, so they make a chain.
  bool follows_from_live(Id condition) const {
    while (graph_[condition].op == Opcode::either) {
      if (graph_[condition].in[1] == live_) return true;
      condition = graph_[condition].in[0];
    }
    return condition == live_;
  }

  Graph& graph_;
  Id gradient_;
  Id live_;
  std::vector<bool> depends_;
  std::vector<std::pair<Node, int>> path_;
};

/// Carries a state's gradient backwards, and gives the node that has it in the end.
Id carry_gradient(Loop& loop, Carry carry, Id live, Passage passage, const ScanUse& use) {
  Id result = carry.node;
  if (use.is_long) {
    if (Increment increment(loop.graph, carry.node, live); increment.is_found_in(carry.next)) {
      const Carry sum = add_sum(loop, [&](Id so_far) { return increment.added_to(so_far); });
      result = add_total(loop, carry.initial, sum);
      const Id next = loop.graph.make(Opcode::add, result, sum.next);
      // The terms of a running sum have this very gradient, and then nothing else need carry it.
      for (Port& port : loop.ports) {
        if (port.role == Role::store && port.node == carry.next) port.node = next;
      }
      carry.next = next;
    } else if (passage == Passage::selected || (use.is_very_long && passage != Passage::leaky_neuron)) {
      carry.next = compensate_kept_steps(loop, carry);
    }
  }
  loop.carries.push_back(carry);
  return result;
}

}  // namespace

ScanState define_scan(std::string_view source, ScanSignature signature) {
  Function step = parse(scan_name, source, signature, true);
  const std::size_t inputs = signature.inputs.size();
  ScanState scan{std::move(signature), std::move(step), inputs, next_serial()};
  scan.tracks_liveness = has_hazards(scan);
  return scan;
}

ScanState tangent_of(const ScanState& scan, const std::vector<bool>& given) {
  const Function& step = scan.step;
  check_count(scan_name, "flags", step.arguments.size(), given.size());
  ScanState derived{
      scan.signature, {.graph = step.graph, .clock = step.clock}, scan.typed_inputs, next_serial()};
  auto& [graph, arguments, results, clock, as_wide_as] = derived.step;
  std::vector<Seed> seeds;
  std::size_t next = 0;
  for (const auto group : {&ScanSignature::inputs, &ScanSignature::params, &ScanSignature::state}) {
    const std::vector<std::string>& names = scan.signature.*group;
    for (const Id argument : std::span(step.arguments).subspan(next, names.size()))
      arguments.push_back(argument);
    for (const std::string& name : names) {
      if (given[next] || group == &ScanSignature::state) {
        seeds.push_back({step.arguments[next], {arguments.emplace_back(graph.argument())}});
        (derived.signature.*group).push_back("d_" + name);
      }
      ++next;
    }
  }
  const std::size_t states = scan.signature.state.size();
  const std::size_t flags = scan.tracks_liveness ? states : 0;
  for (Seed& seed : std::span(seeds).last(flags)) {
    seed.gradient.live = arguments.emplace_back(graph.argument());
    derived.signature.state.emplace_back("counts");
  }

  const std::vector<Gradient> tangents = push_forward(graph, seeds, step.results);
  for (const Gradient& tangent : tangents) results.push_back(settle(graph, tangent));
  results.insert(results.end() - std::ssize(scan.signature.state),
                 step.results.end() - std::ssize(scan.signature.state), step.results.end());
  for (const Gradient& tangent : std::span(tangents).last(flags))
    results.push_back(graph.make(Opcode::not_equal, counts(graph, tangent), graph.constant(0)));
  // The tangent of a state and its flag are as wide as the state.
  as_wide_as = step.as_wide_as;
  while (step.reduces() && as_wide_as.size() < results.size())
    as_wide_as.push_back(as_wide_as[as_wide_as.size() - states]);
  for (std::string& name : derived.signature.outputs) name.insert(0, "d_");
  derived.tracks_liveness = has_hazards(derived);
  derived.length_param = scan.length_param;
  return derived;
}

Loop forward_loop(const ScanState& scan, const ScanUse& use) {
  Loop loop = start_loop(scan, false);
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
  Loop loop = start_loop(scan, true);
  Graph& graph = loop.graph;
  loop.replayed = connect_arguments(scan, use, Role::restore, loop);
  const auto read = [&](Role role) { return loop.ports.emplace_back(Port{role, graph.argument()}).node; };
  const std::size_t outputs = scan.signature.outputs.size();
  const std::size_t inputs = scan.signature.inputs.size();
  const std::size_t first_state = inputs + scan.signature.params.size();
  const bool tracks_liveness = scan.tracks_liveness;

  // Each state's gradient is carried backwards, and with it, where that matters, whether it counts at all.
  std::vector<Seed> seeds;
  std::vector<Carry> carried;
  std::vector<Carry> liveness;
  for (std::size_t index = 0; index < use.results.size(); ++index) {
    const bool given = use.results[index] != 0;
    const Id exists = where_result_exists(graph, scan.step, index);
    if (index < outputs) {
      if (given) seeds.push_back({scan.step.results[index], {read(Role::stream), exists}});
      continue;
    }
    const Gradient last = given ? Gradient{read(Role::fixed), exists} : Gradient{};
    const Id initial = given && exists == no_node ? last.value : settle(graph, last);
    carried.push_back({graph.argument(), initial});
    if (tracks_liveness) liveness.push_back({graph.argument(), counts(graph, last)});
    seeds.push_back(
        {scan.step.results[index], {carried.back().node, tracks_liveness ? liveness.back().node : no_node}});
  }

  const std::vector<Gradient> gradients = pull_back(graph, seeds, scan.step.arguments, params_of(scan));
  for (std::size_t index = 0; index < gradients.size(); ++index) {
    const Gradient gradient = gradients[index];
    Port result{Role::store, settle(graph, gradient)};
    if (index >= first_state) {
      const std::size_t state = index - first_state;
      const Id live = tracks_liveness ? liveness[state].node : no_node;
      const Passage passage =
          find_passage(scan.step.graph, loop.replayed[state].node, loop.replayed[state].next);
      result = {Role::last, carry_gradient(loop, {carried[state].node, carried[state].initial, result.node},
                                           live, passage, use)};
      if (tracks_liveness) loop.carries.push_back({live, liveness[state].initial, counts(graph, gradient)});
    } else if (index >= inputs) {
      result = {Role::last, sum_over_steps(loop, result.node, use.is_long)};
    }
    if (use.wanted[index]) loop.ports.push_back(result);
  }
  return loop;
}

}  // namespace tolva::detail::kernel
