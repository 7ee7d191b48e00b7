// Which contractions of a tree share one pass.
#pragma once

#include <vector>

#include "einsum/order/tree.hpp"

namespace tolva::detail::einsum {

/// The nodes that one pass reads to make a node's tensor.
struct Group {
  std::vector<int> members;  ///< Two inputs, then factors. Empty for a leaf, or if the node is never stored.
  bool sums = false;
  double operations = 0;  ///< Real ones, as if the type were real.
  double products = 0;
};

/// A group for each node. A product that only scales a tensor joins the pass that reads it or the one that
/// feeds it, where `fuses` allows that for the node that the pass makes and it saves the share `least_saving`
/// of the cost.
std::vector<Group> group_nodes(const Tree& tree, const std::vector<bool>& fuses, double least_saving);

}  // namespace tolva::detail::einsum
