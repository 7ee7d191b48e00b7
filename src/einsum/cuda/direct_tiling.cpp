#include "einsum/cuda/direct_tiling.hpp"

#include <algorithm>

#include "core/numeric.hpp"
#include "einsum/cuda/cost.hpp"

namespace tolva::detail::einsum::gpu {
namespace {

constexpr int max_threads = 512;
/// Addresses, counters and the loads in flight.
constexpr int other_registers = 36;

}  // namespace

Tiler::Tiler(const Problem& problem, Engine engine, int sum_registers)
    : engine_(engine),
      sum_registers_(sum_registers),
      item_bytes_(item_size(problem.tensors[slot_a].dtype)),
      sum_bytes_(item_size(problem.sum_type())),
      parts_(is_complex(problem.sum_type()) ? 2 : 1),
      scalar_rate_(scalar_rate(problem.sum_type(), *problem.device)) {}

Tiling Tiler::scalar_tiling(int batches, Tiling tiling) const {
  const int sums = tiling.row_repeats * tiling.column_repeats;
  const int loaded = tiling.row_repeats + tiling.column_repeats;
  if (sums * sum_bytes_ > 4 * sum_registers_) return {};
  tiling.threads = round_up(batches * tiling.row_workers * tiling.column_workers, 32);
  tiling.registers = (sums + 2 * loaded) * sum_bytes_ / 4 + other_registers;
  const double warps = tiling.threads / 32.0;
  const auto reads = [&](int count) { return count / std::min<double>(count & -count, 16.0 / item_bytes_); };
  const double accesses = reads(tiling.row_repeats) + reads(tiling.column_repeats);
  tiling.math_cycles = tiling.threads * sums / scalar_rate_;
  tiling.instructions = warps * (sums * parts_ * parts_ + accesses + (item_bytes_ < 4 ? loaded : 0));
  tiling.shared_cycles = warps * std::max(accesses, loaded * item_bytes_ / 7.0);
  return tiling;
}

Tiling Tiler::tensor_tiling(int batches, Tiling tiling) const {
  const int tiles = tiling.row_repeats * tiling.column_repeats;
  const int fragments = 2 * tiling.row_repeats + tiling.column_repeats;
  const int words = engine_ == Engine::float64 ? 2 * parts_ : 1;
  if (4 * tiles * words > sum_registers_) return {};
  const int warps = batches * tiling.row_workers * tiling.column_workers;
  tiling.threads = 32 * warps;
  tiling.registers =
      (4 * tiles + fragments * (engine_ == Engine::float64 ? 1 : 2)) * words + other_registers + 8;
  const double products = tiles * parts_ * parts_;
  const double rate = engine_ == Engine::half ? 950 : engine_ == Engine::tf32 ? 500 : 130;
  const bool widens = engine_ == Engine::float64 && item_bytes_ < 8 * parts_;
  const double loads = engine_ == Engine::half ? fragments / 2.0
                                               : fragments * (engine_ == Engine::tf32 ? 4
                                                              : widens                ? 1 + parts_
                                                                                      : 1);
  tiling.math_cycles = warps * products * 128 / rate;
  if (widens) tiling.math_cycles = overlapped(tiling.math_cycles, warps * fragments * parts_ / 2.0);
  tiling.instructions = warps * (2 * products + loads) / depth_unit(engine_);
  tiling.shared_cycles = warps * fragments * 8 * item_bytes_ / 128.0;
  return tiling;
}

const Tiling& Tiler::tile(int batches, int rows, int columns) {
  const auto [entry, is_new] =
      known_.try_emplace(std::int64_t{batches} << 40 | std::int64_t{rows} << 20 | columns);
  if (!is_new) return entry->second;
  const bool scalar = engine_ == Engine::scalar;
  const int row_unit = scalar ? 1 : 16;
  const int column_unit = scalar ? 1 : 8;
  double best = impossible;
  for (const int row_repeats : {1, 2, 3, 4, 6, 8}) {
    for (const int column_repeats : {1, 2, 3, 4, 5, 6, 8, 10, 12}) {
      Tiling tiling{row_repeats, column_repeats, ceil_div(rows, row_repeats * row_unit),
                    ceil_div(columns, column_repeats * column_unit)};
      if (std::int64_t{batches} * tiling.row_workers * tiling.column_workers > max_threads) continue;
      tiling.rows = tiling.row_workers * row_repeats * row_unit;
      tiling.columns = tiling.column_workers * column_repeats * column_unit;
      tiling = scalar ? scalar_tiling(batches, tiling) : tensor_tiling(batches, tiling);
      if (tiling.threads == 0 || tiling.threads > max_threads || tiling.threads * tiling.registers > 60000)
        continue;
      double cost =
          overlapped(overlapped(tiling.math_cycles, tiling.instructions / 3.6), tiling.shared_cycles) +
          tiling.shared_cycles / 8;
      // Each of the four schedulers should get a warp.
      if (tiling.threads < 128) cost *= 1 + (128 - tiling.threads) / 320.0;
      if (cost >= best) continue;
      best = cost;
      entry->second = tiling;
    }
  }
  return entry->second;
}

}  // namespace tolva::detail::einsum::gpu
