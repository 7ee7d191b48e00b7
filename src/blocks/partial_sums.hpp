// Cuts long sums into parts: to give all threads work, and to keep the rounding of many pairs small.
#pragma once

#include <cstdint>

#include "blocks/pass.hpp"

namespace tolva::detail::blocks {

struct PartialSums {
  std::int64_t elements = 0;
  /// Adds them up into the result. It has no targets if no sum was cut.
  Pass total;
};

/// Replaces some targets of the pass by their parts, which do not depend on the number of threads. A part
/// that is made for the sake of threads has at least `least_work` multiply-adds.
PartialSums cut_long_sums(Pass& pass, double least_work);

}  // namespace tolva::detail::blocks
