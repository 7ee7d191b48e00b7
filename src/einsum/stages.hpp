// A contraction as several smaller ones, for front ends that differentiate each and keep what lies between.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "einsum/problem.hpp"
#include "tolva/einsum.hpp"

namespace tolva::detail::einsum {

struct Stage {
  std::vector<int> positions;  ///< As in a Path.
  /// The result's labels that are longer than 1, outermost first, numbered as they first appear in the
  /// inputs.
  Labels layout;
};

/// Reads no data. `entries` counts what each sparse operand stores, with -1 for a dense one, or is empty.
TOLVA_API std::vector<Stage> find_stages(const Equation& equation, std::span<const TensorView> operands,
                                         std::span<const std::int64_t> entries, const EinsumOptions& options);

}  // namespace tolva::detail::einsum
