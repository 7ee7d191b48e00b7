// Where a block of the solver's kernels keeps its matrices. The host and the kernels both read this.
#pragma once

#include "linalg/problem.cuh"

namespace tolva::detail::linalg {

/// Shared memory holds, in order: room for sums across warps, each matrix's sweep ranges, each one's small
/// arrays, and then every x and every y that is not in the workspace. Strides are from matrix to matrix.
struct Arrangement {
  static constexpr int partial_sums = 64;
  static constexpr int range_bytes = 16;

  Index x_pitch = 0;
  Index x_stride = 0;
  int y_pitch = 0;
  Index y_stride = 0;
  int small_stride = 0;  ///< In real numbers.
  int spare = 0;         ///< Rows of x for complete_basis().
  void* x_workspace = nullptr;
  void* y_workspace = nullptr;
};

struct SolverParams {
  Problem problem;
  Arrangement arrangement;
};

}  // namespace tolva::detail::linalg
