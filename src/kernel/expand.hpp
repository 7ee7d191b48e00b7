// Operations that exist for the sake of their derivatives, in terms of those that the back ends have.
#pragma once

#include "kernel/graph.hpp"

namespace tolva::detail::kernel {

/// The constant third operand of Opcode::pow_slope counts the derivatives by the base, and in this unit those
/// by the exponent.
inline constexpr int by_exponent = 1024;

/// A node with the value of `node`, whose operands are in `graph` already. It must not be derived again.
Id expand(Graph& graph, const Node& node);

/// The reciprocal of a tiny number overflows, so it comes as two factors, to be applied in this order.
std::array<Id, 2> reciprocal_factors(Graph& graph, Id divisor);

}  // namespace tolva::detail::kernel
