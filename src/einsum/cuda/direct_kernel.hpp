#pragma once

#include "einsum/cuda/direct_model.hpp"
#include "einsum/cuda/pass.hpp"

namespace tolva::detail::einsum::gpu {

/// Adds device/direct.cuh with a shape that DirectModel found for this problem.
void schedule_direct(const Problem& problem, Engine engine, const DirectShape& shape, Schedule& schedule);

}  // namespace tolva::detail::einsum::gpu
