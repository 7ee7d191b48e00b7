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

/// The gradient of each of `arguments`, given those of some nodes.
std::vector<Gradient> pull_back(Graph& graph, std::span<const Seed> seeds, std::span<const Id> arguments);

/// The tangent of each of `results`, given those of some arguments.
std::vector<Id> push_forward(Graph& graph, std::span<const Seed> seeds, std::span<const Id> results);

/// The gradient as a plain value, which is 0 where it does not count.
Id settle(Graph& graph, Gradient gradient);

/// total + term, fused if `term` is a product. Only derived code is fused: the user's rounds as written.
Id accumulate(Graph& graph, Id total, Id term);

}  // namespace tolva::detail::kernel
