// Turns passes into tasks, by asking the back ends for kernels.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "cuda/device.hpp"
#include "einsum/memory_map.hpp"
#include "einsum/program.hpp"

namespace tolva::detail::einsum {

/// What a program is planned for.
struct Machine {
  std::optional<cuda::DeviceInfo> gpu;
  int threads = 1;

  std::size_t alignment() const { return gpu ? 256 : 64; }
};

/// Fills in the program's body and workspace, which stays within `limit`. Returns the passes whose fused
/// factors or epilogue no kernel would take; unless there are none, the program cannot be run.
std::vector<int> lower(Program& program, const MemoryMap& memory, const EinsumOptions& options,
                       const Machine& machine, std::size_t limit);

}  // namespace tolva::detail::einsum
