// Fits temporaries into a limit by working on a range of some labels at a time.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "einsum/schedule.hpp"

namespace tolva::detail::einsum {

struct Slicing {
  Schedule schedule;  ///< With the passes that no slice changes moved before the loops, if there is room.
  Dims block;         ///< The extent of each label within a slice.
  double cost = 0;
};

/// The cheapest slicing found whose temporaries fit in `limit` bytes, cutting only labels that are `allowed`.
std::optional<Slicing> find_slicing(const Schedule& schedule, const Dims& extents, const CostModel& model,
                                    const std::vector<bool>& allowed, std::size_t limit,
                                    std::size_t alignment);

/// The cost of the schedule when each pass runs once for every slice.
double sliced_cost(const Schedule& schedule, const Dims& extents, const Dims& block, const CostModel& model);

}  // namespace tolva::detail::einsum
