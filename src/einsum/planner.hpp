// From a call to its program.
#pragma once

#include "einsum/call.hpp"
#include "einsum/program.hpp"

namespace tolva::detail::einsum {

/// Reads no data and needs no GPU: without one, it plans for the default DeviceInfo.
Program plan_program(const Call& call, int threads);

}  // namespace tolva::detail::einsum
