// How a pass is laid over a GPU's threads.
#pragma once

#include <cstdint>
#include <vector>

#include "core/cache.hpp"
#include "gpu/device.hpp"
#include "kernel/pass.hpp"

namespace tolva::detail::kernel {

/// How the adjacent elements of one thread lie in a tensor. gpu/position.cuh has the same names.
enum class Access : std::uint8_t { packed, repeated, strided, folded };

/// Everything that generated code depends on beside the loop. It holds no extent, stride or scalar value.
struct Variant {
  struct Tensor {
    DType dtype = DType::float32;
    Access access = Access::packed;
    int layout = 0;  ///< Tensors with equal strides share their index arithmetic.
  };

  bool in_double = false;
  int rank = 1;
  int lanes = 1;  ///< The elements of one thread.
  int chunk = 1;  ///< The steps whose loads are issued together.
  /// With too few elements to hide the latency of memory, so many chunks are loaded while as many others run.
  int chunks_ahead = 0;
  int resident_blocks = 1;  ///< Caps the registers, so that so many blocks of 256 fit on a multiprocessor.
  bool unrolled = true;
  bool tries_first = false;     ///< With a quick guard: see gpu/guard.cuh.
  bool whole_chunks = false;    ///< The steps are a multiple of `chunk`.
  bool ragged = false;          ///< The innermost extent is no multiple of `lanes`.
  bool huge = false;            ///< Threads are too many for 31 bits.
  std::vector<Tensor> tensors;  ///< One for each port.
  std::vector<int> layouts;     ///< For each layout, a port that has it.

  void add_to(CacheKey& key) const;
};

/// Gives each port its tensor, and finds the layouts that they share, for threads that move `lanes` elements.
void describe_tensors(const Loop& loop, const Pass& pass, int lanes, std::vector<Variant::Tensor>& tensors,
                      std::vector<int>& layouts);

/// About how many instructions these operations take for one element.
int count_instructions(const Graph& graph, const std::vector<Id>& operations);

/// The instructions of unrolled code, which bounds the time that NVRTC takes.
inline constexpr int code_budget = 3000;

Variant choose_variant(const ScheduledLoop& schedule, const Pass& pass, const gpu::DeviceInfo& device);

}  // namespace tolva::detail::kernel
