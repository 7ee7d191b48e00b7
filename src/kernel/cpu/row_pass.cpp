#include "kernel/cpu/row_pass.hpp"

#include <algorithm>
#include <numeric>

#include "core/message.hpp"
#include "cpu/parallel.hpp"
#include "kernel/cpu/machine.hpp"
#include "tolva/settings.hpp"

namespace tolva::detail::kernel {
namespace {

/// Instructions count their vectors in an int.
constexpr int most_tile_blocks = 1 << 26;
/// Of a piece of a row. It decides the order of a sum, so it does not follow the cache.
constexpr int piece_blocks = 32;

}  // namespace

void run_in_rows(const CpuPass& planned, Addresses addresses) {
  const Bytecode& code = planned.program->bytecode;
  const Pass& pass = planned.pass;
  const std::int64_t length = pass.extents.back();
  const std::int64_t rows = pass.elements() / length;
  const std::int64_t block_items = block_bytes / item_size(pass.compute_type());
  const std::int64_t task_rows = ceil_div(least_task(code, pass), length);
  const int threads = static_cast<int>(std::min<std::int64_t>(get_num_threads(), ceil_div(rows, task_rows)));

  std::int64_t tile_rows = pass.row_group;
  if (tile_rows == 0) {
    tile_rows = std::clamp<std::int64_t>(best_tile_blocks(code, pass) * block_items / length, 1,
                                         ceil_div(rows, threads));
    // Instructions use a tensor's own memory only for whole blocks.
    const std::int64_t unit = block_items / std::gcd(length, block_items);
    if (tile_rows > unit) tile_rows -= tile_rows % unit;
  }
  // No tile straddles two lines.
  const std::int64_t line = pass.row_group > 0 ? pass.extents.end()[-2] : rows;
  const std::int64_t tiles_of_line = ceil_div(line, tile_rows);
  const std::int64_t tiles = rows / line * tiles_of_line;
  const std::int64_t task =
      std::max(ceil_div(task_rows, tile_rows), ceil_div(tiles, std::int64_t{threads} * 4));

  if (length / block_items > most_tile_blocks)
    fail<MemoryError>("scan: a row of ", length, " elements does not fit in a tile");
  const auto tile_blocks = static_cast<int>(ceil_div(tile_rows * length, block_items));
  const std::size_t bytes = scratch_bytes(code, tile_blocks);
  const cpu::Buffer scratch = cpu::allocate(bytes * threads);
  cpu::parallel_tasks(ceil_div(tiles, task), threads, [&](std::int64_t index, int thread) {
    Machine machine(planned, addresses, {code, scratch.get() + thread * bytes, tile_blocks});
    for (std::int64_t tile = index * task; tile < std::min(tiles, (index + 1) * task); ++tile) {
      const std::int64_t within = tile % tiles_of_line * tile_rows;
      machine.run_rows(
          {tile, tile / tiles_of_line * line + within, std::min(tile_rows, line - within), 0, length});
    }
  });
}

void run_in_pieces(const CpuPass& planned, Addresses addresses) {
  const Pass& pass = planned.pass;
  const std::int64_t length = pass.extents.back();
  const std::int64_t piece = piece_blocks * block_bytes / item_size(pass.compute_type());
  const std::int64_t pieces = ceil_div(length, piece);
  const std::int64_t rows = pass.elements() / length;
  const int threads = get_num_threads();
  const std::int64_t task = std::max(ceil_div(least_task(planned.program->bytecode, pass), piece),
                                     ceil_div(rows * pieces, std::int64_t{threads} * 4));
  const std::size_t bytes = scratch_bytes(planned.program->bytecode, piece_blocks);
  const cpu::Buffer scratch = cpu::allocate(bytes * threads);
  for (Sweeps sweeps(planned.program->bytecode, active_routines(pass.in_double), rows, pieces);
       !sweeps.is_done(); sweeps.finish_sweep()) {
    const Bytecode code = sweeps.present_code();
    cpu::parallel_tasks(ceil_div(rows * pieces, task), threads, [&](std::int64_t index, int thread) {
      Machine machine(planned, addresses, {code, scratch.get() + thread * bytes, piece_blocks}, &sweeps);
      for (std::int64_t tile = index * task; tile < std::min(rows * pieces, (index + 1) * task); ++tile) {
        const std::int64_t column = tile % pieces * piece;
        machine.run_rows({tile % pieces, tile / pieces, 1, column, std::min(piece, length - column)});
      }
    });
  }
}

}  // namespace tolva::detail::kernel
