// How a pass over rows is laid over a GPU's threads. A team of threads has a row, and each member has some
// packs of adjacent elements, which alternate with those of the others.
#pragma once

#include "kernel/gpu/variant.hpp"

namespace tolva::detail::kernel {

/// Everything that generated code depends on beside the loop.
struct RowVariant {
  bool in_double = false;
  int outer_rank = 1;

  // These decide the order of a sum. They follow from the row's length and the kind of kernel alone, so that
  // a backward pass finds the very sums of the forward one.
  int lanes = 1;
  int team = 1;  ///< A power of two.
  bool compensated = false;

  /// The packs of a thread if they stay in registers. With 0, each reduction reads the row again.
  int packs = 0;
  /// A block has a piece of a row, and each level of reductions takes a launch before that of the results.
  bool in_pieces = false;
  bool ragged = false;  ///< Some members lack their last pack.
  int block = 1;
  int chunk = 1;  ///< The steps whose loads are issued together.
  /// The steps whose grouped values wait in shared memory to be summed together.
  int group_steps = 0;
  /// Without `packs`, so many values of each element last from step to step, in scratch memory.
  int scratch_rows = 0;
  std::vector<Variant::Tensor> tensors;  ///< One for each port. One that is grouped has Access::folded.
  std::vector<int> layouts;

  void add_to(CacheKey& key) const;
};

/// For each node, the longest chain of reductions that ends in it.
std::vector<int> find_levels(const Graph& graph);

RowVariant choose_row_variant(const ScheduledLoop& schedule, const Pass& pass);

}  // namespace tolva::detail::kernel
