#include "kernel/rows.hpp"

#include <algorithm>

#include "core/message.hpp"
#include "kernel/expand.hpp"
#include "kernel/scan_loops.hpp"

namespace tolva::detail::kernel {
namespace {

/// Removes the items from `first` on whose width is Width::wide.
template <class T>
void drop_wide(std::vector<T>& items, std::span<const Width> widths, std::size_t first) {
  for (std::size_t index = widths.size(); index-- > first;) {
    if (widths[index] == Width::wide) items.erase(items.begin() + static_cast<std::ptrdiff_t>(index));
  }
}

/// Gradients are masked by conditions that the widths turn into constants.
Id make_folding_logic(Graph& graph, const Node& node) {
  for (int side = 0; side < 2 && (node.op == Opcode::both || node.op == Opcode::either); ++side) {
    if (!graph.is_constant(node.in[side])) continue;
    const bool holds = !graph.is_constant(node.in[side], 0);
    if (holds == (node.op == Opcode::either)) return graph.constant(holds ? 1 : 0);
    if (is_comparison(graph[node.in[1 - side]].op)) return node.in[1 - side];
  }
  return graph.make(node);
}

/// Settles all that depends only on the widths. Rows without elements get one column that is not real: wide
/// arrays are 0 in it, and reductions leave it out.
Loop resolve_columns(Loop source, const Rows& rows, std::span<const Width> widths) {
  const RowKind kind = rows.kind();
  std::vector<bool> is_absent(source.graph.size());
  if (kind == RowKind::empty) {
    for (std::size_t index = 0; index < widths.size(); ++index) {
      Port& port = source.ports[index];
      if (widths[index] != Width::wide || is_written(port.role)) continue;
      is_absent[port.node] = true;
      port.node = no_node;
    }
    drop_wide(source.ports, widths,
              std::ranges::find_if(source.ports, is_written, &Port::role) - source.ports.begin());
  }
  for (Id id = 0; id < std::ssize(is_absent); ++id) {
    if (is_absent[id]) source.graph.fix_argument(id, 0);
  }
  return rewrite(source, [&](Graph& graph, Id id, std::span<const Id> copies) {
    const Node node = source.graph[id].on(copies);
    if (node.op == Opcode::has_column) {
      if (rows.wide[source.graph[id].in[0]]) return graph.constant(kind == RowKind::empty ? 0 : 1);
      const Id one = graph.constant(1);
      return kind == RowKind::several ? graph.make(Opcode::is_first_column, one) : one;
    }
    if (is_reduction(node.op) && kind != RowKind::several)
      return kind == RowKind::empty ? graph.constant(0) : node.in[0];
    return make_folding_logic(graph, node);
  });
}

/// Makes narrow values explicit: they are computed once for each row, and spread where they meet a wide one.
class Narrower {
 public:
  /// The last port of the loop is the length of a row.
  Narrower(const Loop& source, std::span<const Width> widths) : source_(source), widths_(widths) {}

  Loop narrow() && {
    loop_ = {.backward = source_.backward, .counts_down = source_.counts_down};
    std::vector<Id> copies(source_.graph.size());
    copy_arguments(copies);
    for (Id id = 0; id < source_.graph.size(); ++id) {
      const Node& node = source_.graph[id];
      if (node.op == Opcode::constant) copies[id] = loop_.graph.constant(node.value);
      if (arity(node.op) > 0) copies[id] = translate(node.on(copies));
    }
    for (const auto list : {&Loop::carries, &Loop::replayed, &Loop::totals}) {
      for (const auto [node, initial, next] : source_.*list)
        (loop_.*list).push_back({copies[node], widened(copies[initial]), widened(copies[next])});
    }
    for (std::size_t index = 0; index < source_.ports.size(); ++index) {
      const auto [role, node] = source_.ports[index];
      const Id copy = node == no_node ? no_node : copies[node];
      loop_.ports.push_back({role, role == Role::store ? stored(copy, widths_[index]) : copy});
      // A carry that is summed in the end is left to the plan.
      loop_.narrow_ports.push_back(index < widths_.size() && widths_[index] != Width::wide &&
                                   (role != Role::last || widths_[index] == Width::narrow));
    }
    return std::move(loop_);
  }

 private:
  /// Where a value changes. Each kind includes those before it.
  enum class Varies : std::uint8_t { nowhere, by_row, by_element };

  void copy_arguments(std::vector<Id>& copies) {
    for (Id id = 0; id < source_.graph.size(); ++id) {
      if (source_.graph[id].op == Opcode::argument) copies[id] = loop_.graph.argument();
    }
    varies_.assign(loop_.graph.size(), Varies::by_element);
    for (std::size_t index = 0; index < source_.ports.size(); ++index) {
      const auto [role, node] = source_.ports[index];
      if (node == no_node || role > Role::stream) continue;
      if (role == Role::scalar) {
        varies_[copies[node]] = Varies::nowhere;
      } else if (widths_[index] != Width::wide) {
        varies_[copies[node]] = Varies::by_row;
      }
    }
    if (source_.clock != no_node) varies_[loop_.clock = copies[source_.clock]] = Varies::nowhere;
    length_ = copies[source_.ports.back().node];
  }

  Varies varies(Id id) {
    while (std::ssize(varies_) <= id) {
      const Node& node = loop_.graph[static_cast<Id>(varies_.size())];
      Varies most = Varies::nowhere;
      for (const Id operand : node.operands()) most = std::max(most, varies_[operand]);
      varies_.push_back(!is_row_operation(node.op)   ? most
                        : gives_one_per_row(node.op) ? Varies::by_row
                                                     : Varies::by_element);
    }
    return varies_[id];
  }

  Id widened(Id id) { return varies(id) == Varies::by_row ? loop_.graph.make(Opcode::spread, id) : id; }
  Id unspread(Id id) const { return loop_.graph[id].op == Opcode::spread ? loop_.graph[id].in[0] : id; }

  Id make(Node node) {
    if (std::ranges::any_of(node.operands(), [&](Id in) { return varies(in) == Varies::by_element; })) {
      for (int index = 0; index < arity(node.op); ++index) node.in[index] = widened(node.in[index]);
    }
    return make_folding_logic(loop_.graph, node);
  }
  Id make(Opcode op, Id a, Id b = no_node, Id c = no_node) { return make({op, {a, b, c}}); }

  Id translate(const Node& node) {
    const Id a = node.in[0];
    if (node.op == Opcode::row_sum) return sum(a);
    if (node.op == Opcode::row_any) return any(a);
    if (node.op == Opcode::row_max && varies(a) != Varies::by_element) return a;
    if (node.op == Opcode::quotient && varies(a) == Varies::by_element &&
        varies(node.in[1]) != Varies::by_element) {
      const auto [reciprocal, scale] = reciprocal_factors(loop_.graph, node.in[1]);
      return make(Opcode::multiply, make(Opcode::multiply, a, reciprocal), scale);
    }
    return make(node);
  }

  /// The sum of a value that is 0 beyond the first column, as the gradient of a narrow result is, is that
  /// value.
  Id sum(Id a) {
    if (varies(a) != Varies::by_element) return make(Opcode::multiply, a, length_);
    const Node node = loop_.graph[a];
    if (node.op == Opcode::select && loop_.graph.is_constant(node.in[2], 0)) {
      const Id condition = in_first_column(node.in[0]);
      const Id value = unspread(node.in[1]);
      if (condition != no_node && varies(value) != Varies::by_element)
        return make(Opcode::select, condition, value, node.in[2]);
    }
    return make(Opcode::row_sum, a);
  }

  Id any(Id condition) {
    if (varies(condition) != Varies::by_element) return condition;
    const Id first = in_first_column(condition);
    if (first != no_node) return first;
    return make(Opcode::row_max, make(Opcode::not_equal, condition, loop_.graph.constant(0)));
  }

  /// Of a condition that is false beyond the first column, its narrow value there. Otherwise no_node.
  Id in_first_column(Id condition) {
    std::vector<Id> further;
    while (loop_.graph[condition].op == Opcode::both) {
      further.push_back(unspread(loop_.graph[condition].in[1]));
      if (varies(further.back()) == Varies::by_element) return no_node;
      condition = loop_.graph[condition].in[0];
    }
    if (loop_.graph[condition].op != Opcode::is_first_column) return no_node;
    Id all = loop_.graph.constant(1);
    for (const Id part : further) all = make(Opcode::both, all, part);
    return all;
  }

  Id stored(Id id, Width width) {
    if (width == Width::wide) return widened(id);
    if (width == Width::summed) id = sum(id);
    return varies(id) == Varies::by_row ? id : make(Opcode::row_first, id);
  }

  const Loop& source_;
  std::span<const Width> widths_;
  Loop loop_;
  std::vector<Varies> varies_;
  Id length_ = no_node;
};

}  // namespace

void check_reducible(std::string_view operation, int rank) {
  if (rank > 0) return;
  fail<ValueError>(operation, ": a reduction needs a last axis but ",
                   operation == scan_name ? "a step has" : "the arguments have", " rank 0");
}

Rows::Rows(std::string_view operation, const Function& function, const Dims& shape,
           const std::vector<bool>& wide_arguments, std::size_t states)
    : length(shape.empty() ? 0 : shape.back()), wide(function.graph.size()) {
  check_reducible(operation, static_cast<int>(shape.size()));
  const Graph& graph = function.graph;
  for (std::size_t index = 0; index < wide_arguments.size(); ++index)
    wide[function.arguments[index]] = wide_arguments[index];
  for (bool grows = true; grows;) {
    for (Id id = 0; id < graph.size(); ++id) {
      if (graph[id].op == Opcode::row_max && length == 0)
        fail<ValueError>(operation, ": amax and amin need an element but the last axis has the extent 0");
      if (arity(graph[id].op) == 0 || is_reduction(graph[id].op)) continue;
      wide[id] = std::ranges::any_of(graph[id].operands(), [&](Id in) -> bool { return wide[in]; });
    }
    grows = false;
    for (std::size_t back = 1; back <= states; ++back) {
      const Id state = function.arguments[function.arguments.size() - back];
      if (wide[state] || !wide[function.results[function.results.size() - back]]) continue;
      wide[state] = grows = true;
    }
  }
}

Dims Rows::shape_of(Id node, Dims shape) const {
  shape.back() = wide[node] ? length : 1;
  return shape;
}

Loop fit_to_rows(const Loop& loop, const Rows& rows, std::span<const Width> widths) {
  Loop fitted = resolve_columns(loop, rows, widths);
  // Narrow values are told apart only once nothing is left to fold.
  if (rows.kind() == RowKind::several) fitted = ScheduledLoop(fitted).loop;
  fitted.ports.push_back({Role::scalar, fitted.graph.argument()});
  return rows.kind() == RowKind::several ? Narrower(fitted, widths).narrow() : fitted;
}

void fit_to_rows(LoopCall& call, const Rows& rows, std::span<const Width> widths, std::size_t first_written) {
  if (rows.kind() == RowKind::empty) {
    drop_wide(call.bindings, widths, first_written);
    call.shape.back() = 1;
  }
  call.bindings.emplace_back(Argument(static_cast<double>(rows.length)));
}

}  // namespace tolva::detail::kernel
