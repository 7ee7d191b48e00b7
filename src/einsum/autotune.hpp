// Chooses among a back end's candidates by timing them.
#pragma once

#include <vector>

#include "einsum/step.hpp"

namespace tolva::detail::einsum {

/// A plan that times the candidates at its first run and is the fastest from then on. While a CUDA graph is
/// being captured it runs the first, and leaves the timing for later.
StepPlanPtr autotuned(std::vector<StepPlanPtr> candidates, const Step& step, Device device);

}  // namespace tolva::detail::einsum
