// The precompiled SIMD code that the interpreter calls.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "cpu/isa.hpp"
#include "kernel/cpu/bytecode.hpp"
#include "kernel/pass.hpp"

namespace tolva::detail::kernel {

/// Instructions work through a tile in blocks of this size.
inline constexpr int block_bytes = 256;

/// A stretch of a tile whose elements are evenly spaced in a tensor.
struct Run {
  std::int64_t offset;
  std::int64_t count;
};

/// Where a tile lies in a tensor. Offsets and the stride count elements.
struct Footprint {
  DType dtype;
  std::int64_t stride;
  std::span<const Run> runs;
};

/// For tiles of float or of double.
struct Routines {
  int item_bytes;
  /// Stores to a register that points at `streamed`, which is the start of a cache line, bypass the cache.
  void (*execute)(std::span<const Instruction> instructions, std::byte* const* registers, int blocks,
                  const std::byte* streamed);
  void (*fill_block)(std::byte* block, double value);
  /// Converts and gathers, and pads the last block with zeros.
  void (*load)(std::byte* tile, const std::byte* tensor, const Footprint& footprint);
  void (*store)(const std::byte* tile, std::byte* tensor, const Footprint& footprint);
  /// Writes the sum of each `width` adjacent elements of the first `count`.
  void (*fold)(const std::byte* tile, int count, int width, std::byte* sums);
  /// Computes the elements [begin, end) of a stage's result.
  void (*sum)(const SumStage& stage, const std::byte* source, std::byte* target, std::int64_t begin,
              std::int64_t end);
  /// Performs a row operation on `rows` adjacent rows of `length` elements. `in` and `out` may be one tile.
  void (*across)(Opcode op, const std::byte* in, std::byte* out, std::int64_t rows, std::int64_t length);
};

template <cpu::Isa>
const Routines& routines(bool in_double);

}  // namespace tolva::detail::kernel
