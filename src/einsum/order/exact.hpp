// The best order for a few tensors, by dynamic programming over their subsets.
#pragma once

#include <span>

#include "einsum/order/tree.hpp"

namespace tolva::detail::einsum {

struct ExactOrder {
  Order order;  ///< Over the positions of `leaves`.
  double cost;
};

/// Takes time in proportion to 3^leaves. With `fuses`, a product that a neighbouring step can take in as a
/// factor is costed as never reaching memory.
ExactOrder exact_order(const Tree& tree, std::span<const int> leaves, bool fuses = false);

/// Replaces each costly subtree of up to `width` leaves by the best one, until none improves or `budget`
/// subtrees have been tried.
void refine(Tree& tree, int width, int budget);

/// Tries as many subtrees drawn at random, the costlier the more often, which gets past what refine() settles
/// on.
void refine_at_random(Tree& tree, int width, int subtrees);

}  // namespace tolva::detail::einsum
