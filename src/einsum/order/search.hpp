// Chooses the order of a contraction, or takes the caller's.
#pragma once

#include <memory>

#include "einsum/order/tree.hpp"

namespace tolva::detail::einsum {

/// The most operands for which the default search is exact, and knows about fusion.
inline constexpr int exact_operands = 12;

/// Deterministic, and cached by the network alone, so operands in a new layout need no new search.
std::shared_ptr<const Order> find_order(const Network& network, const CostModel& model,
                                        const EinsumOptions& options, bool fuses);

/// The order in the form that NumPy and opt_einsum take.
Path to_path(const Order& order);

}  // namespace tolva::detail::einsum
