// Reverse-mode and forward-mode derivation. Both add nodes to the graph, so their results can be derived
// again.
#pragma once

#include <span>
#include <vector>

#include "kernel/graph.hpp"

namespace tolva::detail::kernel {

/// A derivative that counts only where `live` is true. Elsewhere `value` may be anything, NaN included.
struct Gradient {
  Id value = no_node;  ///< no_node for a derivative that is 0 everywhere.
  Id live = no_node;   ///< no_node for one that always counts.
};

struct Seed {
  Id node;
  Gradient gradient;
};

/// For each node, whether it is an Opcode::zero_absorbs or part of the operand of one.
std::vector<bool> find_absorbing(const Graph& graph);

/// The gradient of each of `arguments`, given those of some nodes. Opcode::zero_absorbs spends nothing on
/// factors that are made of `params`, constants and comparisons alone.
std::vector<Gradient> pull_back(Graph& graph, std::span<const Seed> seeds, std::span<const Id> arguments,
                                std::span<const Id> params = {});

/// The tangent of each of `results`, given those of some arguments.
std::vector<Gradient> push_forward(Graph& graph, std::span<const Seed> seeds, std::span<const Id> results);

/// The gradient as a plain value, which is 0 where it does not count.
Id settle(Graph& graph, Gradient gradient);

/// The condition under which the gradient of a function's result counts. `graph` extends that of the
/// function.
Id where_result_exists(Graph& graph, const Function& function, std::size_t result);

/// total + term, fused if `term` is a product. Only derived code is fused: the user's rounds as written.
Id accumulate(Graph& graph, Id total, Id term);

}  // namespace tolva::detail::kernel
