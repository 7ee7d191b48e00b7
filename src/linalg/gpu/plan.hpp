// Chooses the solver's kernel for a GPU. No GPU is needed for that.
#pragma once

#include <cstddef>
#include <string>

#include "gpu/kernel.hpp"
#include "linalg/entries.cuh"
#include "linalg/gpu/arrangement.cuh"
#include "linalg/types.hpp"

namespace tolva::detail::linalg {

/// What of a Problem decides its kernel.
struct Form {
  Types types;
  int rows = 0;
  int columns = 0;
  bool hermitian = false;
  bool vectors = true;
  bool full = false;
};

struct GpuPlan {
  gpu::KernelSource source;
  Arrangement arrangement;
  int team = 1;      ///< Threads to a matrix.
  int matrices = 1;  ///< The most that a block takes.
  int resident = 1;  ///< How many such blocks a multiprocessor holds.
  std::size_t fixed_shared = 0;
  std::size_t shared_per_matrix = 0;
  /// Workspace bytes for each matrix in flight.
  std::size_t x_bytes = 0;
  std::size_t y_bytes = 0;

  /// Whether even the small arrays of one matrix fit the device's shared memory.
  bool fits = true;

  gpu::Launch launch(Index batch, const gpu::DeviceInfo& device) const;
};

GpuPlan plan_gpu(const Form& form, const gpu::DeviceInfo& device);

/// The least number from `value` up that is an odd multiple of `unit`. Neighbours at such a distance, each
/// `unit` words wide, fall into different banks.
inline Index odd_multiple(Index value, int unit) { return (ceil_div<Index>(value, unit) | 1) * unit; }

/// The name of an element type in the solver's device code.
std::string element_name(DType type);

}  // namespace tolva::detail::linalg
