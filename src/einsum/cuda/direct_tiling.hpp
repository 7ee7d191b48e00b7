// How the direct kernel's threads or warps share the product of one box.
#pragma once

#include <cstdint>
#include <unordered_map>

#include "einsum/cuda/problem.hpp"

namespace tolva::detail::einsum::gpu {

/// The ordinary arithmetic units, or tensor cores working in one of three types.
enum class Engine : std::uint8_t { scalar, half, tf32, float64 };

/// The depth of one instruction.
constexpr int depth_unit(Engine engine) {
  if (engine == Engine::scalar) return 1;
  return engine == Engine::half ? 16 : engine == Engine::tf32 ? 8 : 4;
}

struct Tiling {
  /// A worker is a thread with a tile of single elements, or a warp with a tile of 16x8 tiles.
  int row_repeats = 0;
  int column_repeats = 0;
  int row_workers = 0;
  int column_workers = 0;
  /// What the workers cover, which may be more than the box.
  int rows = 0;
  int columns = 0;
  int threads = 0;  ///< 0 if the box is too large.
  int registers = 0;
  /// What the block spends on each index of depth.
  double math_cycles = 0;
  double instructions = 0;
  double shared_cycles = 0;
};

class Tiler {
 public:
  /// `sum_registers` bounds the registers that a thread's sums take.
  Tiler(const Problem& problem, Engine engine, int sum_registers);

  /// The cheapest tiling of a box. A search asks for the same sizes many times, so answers are kept.
  const Tiling& tile(int batches, int rows, int columns);

 private:
  Tiling scalar_tiling(int batches, Tiling tiling) const;
  Tiling tensor_tiling(int batches, Tiling tiling) const;

  Engine engine_;
  int sum_registers_;
  int item_bytes_;
  int sum_bytes_;
  int parts_;
  double scalar_rate_;
  std::unordered_map<std::int64_t, Tiling> known_;
};

}  // namespace tolva::detail::einsum::gpu
