// An order for many tensors, one locally best pair at a time.
#pragma once

#include <cstdint>
#include <span>

#include "einsum/order/tree.hpp"

namespace tolva::detail::einsum {

/// Joins `leaves` into one node and returns it. Trial 0 takes the pair that frees the most memory; each later
/// trial draws its own weights and noise from its number. Adds the pairs it scored to `work`.
int join_greedily(Tree& tree, std::span<const int> leaves, int trial, std::int64_t& work);

}  // namespace tolva::detail::einsum
