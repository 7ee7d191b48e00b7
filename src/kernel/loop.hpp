// What both back ends run: for each element, a loop over steps. An element-wise kernel is a loop of one step.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/function_ref.hpp"
#include "kernel/graph.hpp"
#include "tolva/kernel.hpp"

namespace tolva::detail::kernel {

inline constexpr int checkpoint_interval = Scan::checkpoint_interval;

/// How an operand of the loop meets its node.
enum class Role : std::uint8_t {
  scalar,      ///< An argument passed by value.
  fixed,       ///< An argument read once.
  stream,      ///< An argument read at each step.
  restore,     ///< A replayed state, read from its checkpoints.
  store,       ///< Written at each step.
  checkpoint,  ///< A carry, written between each two runs of checkpoint_interval steps.
  last,        ///< A carry, written after the last step.
};

constexpr bool is_written(Role role) { return role >= Role::store; }
constexpr bool is_per_step(Role role) { return role == Role::stream || role == Role::store; }
constexpr bool has_time(Role role) { return role >= Role::stream && role <= Role::checkpoint; }

struct Port {
  Role role;
  Id node;
};

/// An argument that starts as `initial`, which is the same at all steps, and becomes `next` after each step.
struct Carry {
  Id node;
  Id initial;
  Id next;
};

struct Loop {
  Graph graph;
  std::vector<Port> ports;
  std::vector<Carry> carries;
  /// A backward loop takes its steps from the last to the first. Each sees the value that `replayed` had in a
  /// forward run, which is recomputed from the checkpoint before it.
  bool backward = false;
  std::vector<Carry> replayed;
  /// Long sums of a backward loop. Here `next` is one of `carries`, which gathers the terms. After each run
  /// of steps between two checkpoints it is added to `node`, and keeps only what rounding took from that sum.
  std::vector<Carry> totals;
  /// An argument that holds the index of the step, if one is needed. It may count down to 0, not up from it.
  Id clock = no_node;
  bool counts_down = false;
  /// Empty unless the loop works on whole rows. Then it says of each port whether it has one value for a row.
  std::vector<bool> narrow_ports;

  bool has_rows() const { return !narrow_ports.empty(); }
  bool is_narrow(std::size_t port) const { return has_rows() && narrow_ports[port]; }
};

/// What the results need of `source`, without surrogates and with each other operation replaced by
/// `make(graph, id, copies)`. That is a node of the new graph, in which `copies` has the counterpart of each
/// node before `id`.
Loop rewrite(const Loop& source, FunctionRef<Id(Graph&, Id, std::span<const Id>)> make);

/// How often a value changes.
enum class Rate : std::uint8_t { uniform, per_element, per_step };

/// A loop with only the nodes that its results need, sorted by when they are computed. Its graph has none
/// of the operations that expand() replaces, and a port that is never read has no_node.
struct ScheduledLoop {
  explicit ScheduledLoop(const Loop& source);

  Loop loop;
  std::vector<Rate> rates;
  std::vector<Id> setup;   ///< Constants and operations that are the same at all steps.
  std::vector<Id> replay;  ///< Operations that advance the replayed states.
  std::vector<Id> step;
};

}  // namespace tolva::detail::kernel
