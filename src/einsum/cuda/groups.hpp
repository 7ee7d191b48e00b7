// A two-input problem seen as a batch of matrix products.
#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>

#include "einsum/cuda/problem.hpp"

namespace tolva::detail::einsum::gpu {

/// Rows belong to the first input, as do free modes that neither has, and columns to the second.
enum class Group : std::uint8_t { batch, row, column, depth };

inline Group group_of(const Loop& loop) {
  if (loop.summed) return Group::depth;
  if (loop.stride[slot_b] == 0) return Group::row;
  return loop.stride[slot_a] == 0 ? Group::column : Group::batch;
}

/// The group that only this input has.
inline Group own_group(int slot) { return slot == slot_a ? Group::row : Group::column; }

/// The group's modes in the order of a tensor, with those that it lacks last.
inline Order group_order(const Problem& problem, Group group, int slot) {
  Order modes = problem.order(slot);
  for (int mode = 0; mode < problem.mode_count(); ++mode) {
    if (problem.loops[mode].stride[slot] == 0) modes.push_back(mode);
  }
  std::erase_if(modes, [&](int mode) { return group_of(problem.loops[mode]) != group; });
  return modes;
}

inline double extent_of(const Problem& problem, const Order& modes) {
  double extent = 1;
  for (const int mode : modes) extent *= static_cast<double>(problem.loops[mode].extent);
  return extent;
}

/// Whether each factor of the terms can be folded into one of the inputs.
inline bool factors_fit_inputs(const Problem& problem) {
  for (int slot = first_extra; slot < problem.tensor_count(); ++slot) {
    if (problem.multiplies_terms(slot) && !problem.covers(slot_a, slot) && !problem.covers(slot_b, slot))
      return false;
  }
  return true;
}

/// The factors of the terms that are folded into this input.
inline std::vector<int> input_factors(const Problem& problem, int input) {
  std::vector<int> slots;
  for (int slot = first_extra; slot < problem.tensor_count(); ++slot) {
    if (problem.multiplies_terms(slot) && problem.covers(slot_a, slot) == (input == slot_a))
      slots.push_back(slot);
  }
  return slots;
}

}  // namespace tolva::detail::einsum::gpu
