#include "kernel/gpu/row_printer.hpp"

#include <algorithm>

#include "gpu/kernel.hpp"
#include "kernel/gpu/text.hpp"

namespace tolva::detail::kernel {
namespace {

using std::to_string;

constexpr std::string_view row_kernel_pattern = R"(#include "kernel/gpu/row_loop.cuh"

using namespace tolva::device;
using namespace tolva::device::kernel;

struct Shape {
$0};

struct Body {
  using Real = Shape::Real;
  using Values = Pack<Real, Shape::lanes>;
  using At = const RowPosition<Shape>&;
  struct Inputs {
$1  };
  struct State {
$2  };
$3$4};

TOLVA_KERNEL(tolva_rows, RowArguments<Shape>, Shape::block, 1) { run_rows<Shape, Body>(params); }
)";

constexpr std::string_view sweep_pattern = R"(#pragma unroll Shape::unroll
    for (int p = 0; p < at.packs(); ++p) {
$0#pragma unroll
      for (int i = 0; i < Shape::lanes; ++i) {
$1      }
$2    }
)";

/// Each function sweeps over the thread's elements once for each level of reductions, and then once for its
/// results. A sweep computes anew all that it needs but the reductions. Where the elements are in registers,
/// the compiler removes the repeats, and lifts what no step changes out of the time loop.
class RowPrinter {
 public:
  RowPrinter(const ScheduledLoop& schedule, const RowVariant& variant)
      : loop_(schedule.loop),
        graph_(loop_.graph),
        variant_(variant),
        values_(graph_.size()),
        sources_(graph_.size()),
        levels_(find_levels(graph_)) {
    for (Id id = 0; id < graph_.size(); ++id) {
      values_[id] = graph_.is_constant(id) ? literal(graph_[id].value) : variable(id);
    }
    for_ports(loop_, Role::scalar,
              [&](std::size_t port, Id id) { values_[id] = fill("at.scalar($0)", {to_string(port)}); });
    for (const Role role : {Role::fixed, Role::stream}) {
      for_ports(loop_, role, [&](std::size_t, Id id) {
        sources_[id] = (role == Role::stream ? "inputs." : "") + variable(id);
        values_[id] = fill("in$0.get<Real>(i)", {to_string(id)});
      });
    }
    if (loop_.clock != no_node) values_[loop_.clock] = "inputs.clock";
    for (const auto* list : {&loop_.carries, &loop_.totals}) {
      for (const Carry& carry : *list) values_[carry.node] += "[p][i]";
    }
    for (const Carry& state : loop_.replayed)
      values_[state.node] = "state." + variable(state.node) + "[p][i]";
  }

  std::string print() const {
    std::string inputs = sources_of(Role::stream, "    ");
    if (loop_.clock != no_node) inputs += "    Real clock;\n";
    std::string members = sources_of(Role::fixed, "  ");
    for (const auto* list : {&loop_.carries, &loop_.totals}) members += held(*list, "  ");
    const std::string functions =
        start() + read() + (loop_.backward ? place() + restore() + advance() + add_up() : checkpoint()) +
        step() + finish();
    return fill(row_kernel_pattern, {shape(), inputs, held(loop_.replayed, "    "), members, functions});
  }

 private:
  /// What the last sweep of a function does.
  struct Results {
    std::vector<Id> nodes;
    std::string before;  ///< For each pack.
    std::string each;    ///< For each element.
    std::string after;   ///< For each pack.
  };

  /// The template arguments that describe a port's tensor.
  std::string tensor(std::size_t port) const {
    const Variant::Tensor& described = variant_.tensors[port];
    return fill("$0, Access::$1", {gpu::device_type_name(described.dtype), name(described.access)});
  }

  std::string access(std::string_view verb, std::size_t port, std::string_view further) const {
    return fill("at.$0<$1>($2, $3, $4)",
                {verb, tensor(port), to_string(port), to_string(variant_.tensors[port].layout), further});
  }

  std::string sources_of(Role role, std::string_view indent) const {
    std::string text;
    for_ports(loop_, role, [&](std::size_t port, Id id) {
      text += fill("$0Source<Shape, $1> $2;\n", {indent, tensor(port), variable(id)});
    });
    return text;
  }

  static std::string held(const std::vector<Carry>& carries, std::string_view indent) {
    std::string text;
    for (const Carry& carry : carries) text += fill("$0Held<Shape> $1;\n", {indent, variable(carry.node)});
    return text;
  }

  /// Which nodes `roots` are computed from, with or without what lies behind a reduction.
  std::vector<bool> needs_of(const std::vector<Id>& roots, bool through_reductions) const {
    std::vector<bool> needed(graph_.size());
    for (const Id root : roots) needed[root] = true;
    for (Id id = graph_.size(); id-- > 0;) {
      if (!needed[id] || (is_reduction(graph_[id].op) && !through_reductions)) continue;
      for (const Id operand : graph_[id].operands()) needed[operand] = true;
    }
    return needed;
  }

  std::string compute(const Node& node) const {
    // Only stores read Opcode::row_first, and they take a narrow value from the first column anyway.
    if (node.op == Opcode::spread || node.op == Opcode::row_first) return values_[node.in[0]];
    if (node.op == Opcode::is_first_column) return "at.is_first(p, i) ? Real(1) : Real(0)";
    return expression(node, [&](Id operand) { return values_[operand]; });
  }

  std::string sweep(const Results& results) const {
    if (results.each.empty() && results.after.empty()) return "";
    const std::vector<bool> needed = needs_of(results.nodes, false);
    std::string loads;
    std::string body;
    for (Id id = 0; id < graph_.size(); ++id) {
      if (!needed[id] || is_reduction(graph_[id].op)) continue;
      if (!sources_[id].empty())
        loads += fill("      const auto in$0 = $1.pack(at, p);\n", {to_string(id), sources_[id]});
      if (arity(graph_[id].op) > 0)
        body += fill("        const Real $0 = $1;\n", {variable(id), compute(graph_[id])});
    }
    return fill(sweep_pattern, {loads + results.before, body + results.each, results.after});
  }

  std::string sweeps(const Results& results) const {
    const std::vector<bool> needed = needs_of(results.nodes, true);
    std::string text;
    int slot = 0;
    for (int level = 1; level <= std::ranges::max(levels_); ++level) {
      Results terms;
      std::string parts;
      std::string totals;
      for (Id id = 0; id < graph_.size(); ++id) {
        const Node& node = graph_[id];
        if (!needed[id] || levels_[id] != level || !is_reduction(node.op)) continue;
        const std::string_view kind = node.op == Opcode::row_sum ? "Sum" : "Max";
        text += fill("    Row$0<Shape> r$1;\n", {kind, to_string(id)});
        terms.nodes.push_back(node.in[0]);
        terms.each += fill("        r$0.add(at.has(p), $1);\n", {to_string(id), values_[node.in[0]]});
        const std::string place = to_string(slot++);
        parts += fill("    at.leave_part($1, r$0.result());\n", {to_string(id), place});
        if (variant_.in_pieces) totals += fill("    at.add_parts($1, r$0);\n", {to_string(id), place});
        totals += fill("    const Real v$0 = r$0.result();\n", {to_string(id)});
      }
      if (variant_.in_pieces && !parts.empty()) {
        text += fill("    if (at.sweep() == $0) {\n$1$2    return;\n    }\n",
                     {to_string(level), sweep(terms), parts});
      } else {
        text += sweep(terms);
      }
      text += totals;
    }
    return text + sweep(results);
  }

  /// Gives each of `carries` the value of its `source`, all at once.
  void add_assignments(Results& results, const std::vector<Carry>& carries, Id Carry::* source,
                       std::string_view owner) const {
    for (const Carry& carry : carries) {
      const std::string id = to_string(carry.node);
      results.nodes.push_back(carry.*source);
      results.before += fill("      Values next$0;\n", {id});
      results.each += fill("        next$0[i] = $1;\n", {id, values_[carry.*source]});
      results.after += fill("      $0v$1[p] = next$1;\n", {owner, id});
    }
  }

  /// Stores what some ports hold between steps.
  std::string store_held(Role role, std::string_view time) const {
    Results results;
    for_ports(loop_, role, [&](std::size_t port, Id id) {
      results.after +=
          fill("      $0;\n", {access("store", port, fill("$0, p, $1[p]", {time, variable(id)}))});
    });
    return sweep(results);
  }

  std::string shape() const {
    const RowVariant& v = variant_;
    const auto groups = std::ranges::count(v.tensors, Access::folded, &Variant::Tensor::access);
    return fill(
               "  using Real = $0;\n  static constexpr int outer_rank = $1, layouts = $2, ports = $3;\n"
               "  static constexpr int lanes = $4, packs = $5, unroll = $6, team = $7, block = $8;\n",
               {v.in_double ? "double" : "float", to_string(v.outer_rank), to_string(v.layouts.size()),
                to_string(v.tensors.size()), to_string(v.lanes), to_string(v.packs),
                to_string(v.packs > 0 ? v.packs : 2), to_string(v.team), to_string(v.block)}) +
           fill(
               "  static constexpr int chunk = $0, checkpoint_interval = $1;\n"
               "  static constexpr int groups = $2, group_steps = $3, scratch_rows = $4;\n"
               "  static constexpr bool backward = $5, ragged = $6, compensated = $7, in_pieces = $8;\n",
               {to_string(v.chunk), to_string(checkpoint_interval), to_string(groups),
                to_string(v.group_steps), to_string(v.scratch_rows), flag(loop_.backward), flag(v.ragged),
                flag(v.compensated), flag(v.in_pieces)});
  }

  std::string start() const {
    std::string body;
    for_ports(loop_, Role::fixed, [&](std::size_t port, Id id) {
      body += fill("    $0 = $1;\n", {variable(id), access("source", port, "0")});
    });
    Results results;
    std::size_t scratch_row = checkpoint_interval * loop_.replayed.size();
    for (const auto* list : {&loop_.carries, &loop_.totals}) {
      for (const Carry& carry : *list)
        body += fill("    $0.place(at, $1);\n", {variable(carry.node), to_string(scratch_row++)});
      add_assignments(results, *list, &Carry::initial, "");
    }
    return member_function("void start(At at)", body + sweeps(results));
  }

  std::string read() const {
    std::string body = "    Inputs inputs;\n";
    for_ports(loop_, Role::stream, [&](std::size_t port, Id id) {
      body += fill("    $0 = $1;\n", {sources_[id], access("source", port, "time")});
    });
    if (loop_.clock != no_node) body += fill("    inputs.clock = Real($0);\n", {clock_of(loop_)});
    return member_function("Inputs read(At at, int64 time) const", body + "    return inputs;\n");
  }

  std::string checkpoint() const {
    return member_function("void checkpoint(At at, int64 index) const",
                           store_held(Role::checkpoint, "index"));
  }

  std::string place() const {
    std::string body;
    for (std::size_t index = 0; index < loop_.replayed.size(); ++index) {
      body += fill("    state.$0.place(at, $1 + age);\n",
                   {variable(loop_.replayed[index].node), to_string(index * checkpoint_interval)});
    }
    return member_function("void place(At at, int age, State& state) const", body);
  }

  std::string restore() const {
    Results initial;
    add_assignments(initial, loop_.replayed, &Carry::initial, "state.");
    Results loaded;
    for_ports(loop_, Role::restore, [&](std::size_t port, Id id) {
      loaded.after +=
          fill("      state.$0[p] = $1.items;\n", {variable(id), access("load", port, "index, p")});
    });
    return member_function("void restart(At at, State& state) const", sweeps(initial)) +
           member_function("void restore(At at, int64 index, State& state) const", sweep(loaded));
  }

  std::string advance() const {
    Results results;
    add_assignments(results, loop_.replayed, &Carry::next, "next.");
    return member_function("void advance(At at, const Inputs& inputs, const State& state, State& next) const",
                           sweeps(results));
  }

  std::string add_up() const {
    Results results;
    for (const auto [total, initial, part] : loop_.totals) {
      results.each += fill(
          "        const Real sum$0 = $1 + $2;\n        $2 = op::add_error($1, $2);\n        $1 = sum$0;\n",
          {to_string(total), values_[total], values_[part]});
    }
    return member_function("void add_up(At at)", sweep(results));
  }

  std::string step() const {
    Results results;
    std::string grouped;
    int groups = 0;
    for_ports(loop_, Role::store, [&](std::size_t port, Id id) {
      const std::string out = "out" + to_string(port);
      results.nodes.push_back(id);
      results.before += fill("      Values $0;\n", {out});
      results.each += fill("        $0[i] = $1;\n", {out, values_[id]});
      if (variant_.tensors[port].access != Access::folded) {
        results.after += fill("      $0;\n", {access("store", port, "time, p, " + out)});
        return;
      }
      results.after += fill("      at.add_to_group($0, time, p, $1);\n", {to_string(groups), out});
      grouped += fill("    at.sum_group($0, $1, $2, time);\n",
                      {to_string(groups++), to_string(port), to_string(variant_.tensors[port].layout)});
    });
    add_assignments(results, loop_.carries, &Carry::next, "");
    return member_function("void step(At at, int64 time, const Inputs& inputs, const State& state)",
                           sweeps(results)) +
           member_function("void sum_groups(At at, int64 time) const", grouped);
  }

  std::string finish() const {
    return member_function("void finish(At at) const", store_held(Role::last, "0"));
  }

  const Loop& loop_;
  const Graph& graph_;
  const RowVariant& variant_;
  std::vector<std::string> values_;   ///< How lane i of pack p of each node is written.
  std::vector<std::string> sources_;  ///< The Source of each node that is read from a tensor.
  std::vector<int> levels_;
};

}  // namespace

std::string print_row_kernel(const ScheduledLoop& schedule, const RowVariant& variant) {
  return RowPrinter(schedule, variant).print();
}

}  // namespace tolva::detail::kernel
