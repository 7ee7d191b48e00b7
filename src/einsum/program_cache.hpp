// Programs, kept by the values that decide them.
#pragma once

#include <memory>

#include "core/cache.hpp"
#include "einsum/program.hpp"

namespace tolva::detail::einsum {

/// All that decides a program beyond the equation and the options.
CacheKey layout_key(const Call& call);

/// Whether `out` shares memory with anything that is read. The views must have passed their checks.
bool out_overlaps_input(const Call& call);

/// The shape of the result, checked and remembered.
Dims find_shape(const Equation& equation, std::span<const TensorView> operands);

/// The program for the call, from the cache if it is there. Sets `call.overlaps`.
std::shared_ptr<const Program> find_program(Call& call);

}  // namespace tolva::detail::einsum
