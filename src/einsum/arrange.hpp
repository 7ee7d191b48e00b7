// The layout of intermediates.
#pragma once

#include "einsum/schedule.hpp"

namespace tolva::detail::einsum {

/// Orders the axes of each packed temporary to suit both the pass that writes it and the one that reads it.
void arrange_temporaries(Schedule& schedule, const Dims& extents, const CostModel& model);

}  // namespace tolva::detail::einsum
