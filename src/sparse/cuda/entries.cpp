// Copies, and the operations that visit each stored entry once, on a GPU.
#include <algorithm>
#include <bit>

#include "core/layout.hpp"
#include "sparse/cuda/backend.hpp"
#include "sparse/cuda/launch.hpp"

namespace tolva::detail::sparse {
namespace {

KernelSpec entry_kernel(std::string_view function, std::string_view params, DType dtype, DType index,
                        std::int64_t block_rows, std::int64_t block_columns) {
  return {"entries.cuh", function, params, dtype,
          index,         256,      1,      {{"block_rows", block_rows}, {"block_columns", block_columns}}};
}

}  // namespace

const Backend& cuda_backend() {
  static const auto* const instance = new CudaBackend;
  return *instance;
}

void CudaBackend::copy(const Copy& copy, Scratch& scratch) const {
  const Copy::Mode& across = copy.modes[0];
  const Copy::Mode& down = copy.modes[1];
  const bool is_flat = down.extent == 1 && copy.modes.size() == 2;
  if (is_flat && copy.from == copy.to && !copy.conj && across.source_stride == 1 &&
      across.target_stride == 1) {
    return cuda::copy_bytes(copy.target, copy.source, across.extent * item_size(copy.to), scratch.stream());
  }
  const bool transposing = down.source_stride == 1 && across.source_stride != 1 && down.extent >= 8;
  const int width = transposing || (!is_flat && across.extent <= 512) ? 32 : 1024;
  CopyParams params{copy.source, copy.target, 1, static_cast<int>(copy.modes.size())};
  for (int mode = 0; mode < params.modes; ++mode) {
    params.extents[mode] = copy.modes[mode].extent;
    params.source_strides[mode] = copy.modes[mode].source_stride;
    params.target_strides[mode] = copy.modes[mode].target_stride;
    params.tiles *= ceil_div(params.extents[mode], mode == 0 ? width : mode == 1 ? 1024 / width : 1);
  }
  KernelSpec spec{.header = "entries.cuh",
                  .function = "copy_tiles",
                  .params = "CopyParams",
                  .value = copy.to,
                  .source = copy.from};
  spec.with({{"tile_width", width}, {"transposing", transposing}, {"conj", copy.conj}});
  spec.launch(std::min<std::int64_t>(params.tiles, 1 << 20), params, scratch.stream());
}

void CudaBackend::gather(const GatherParams& params, DType dtype, DType index, Scratch& scratch) const {
  if (!scratch.live()) return;
  entry_kernel("gather_values", "GatherParams", dtype, index, params.rows, params.columns)
      .launch_threads(params.entries * params.rows * params.columns, params, scratch.stream());
}

void CudaBackend::scatter(const ScatterParams& params, DType dtype, DType index, Scratch& scratch) const {
  if (!scratch.live()) return;
  const Pattern& a = params.a;
  entry_kernel("add_entries", "ScatterParams", dtype, index, a.block_rows, a.block_columns)
      .launch_threads(a.rows * a.block_rows * 32, params, scratch.stream());
}

void CudaBackend::sample(const SampleParams& params, DType dtype, DType index, Scratch& scratch) const {
  if (!scratch.live()) return;
  const Pattern& a = params.a;
  const int widest = 16 / item_size(dtype);
  const bool aligned = alignment_of(params.x) == 16 && alignment_of(params.y) == 16 &&
                       (params.x_stride | params.y_stride | params.depth) % widest == 0;
  const int pack = aligned ? widest : 1;
  const bool tensor_cores = is_half(dtype) && aligned && a.block_rows % 16 == 0 && a.block_columns % 8 == 0 &&
                            cuda::device_info(scratch.device().index).arch >= 80;
  int height = 0;
  int width = 0;
  int lanes = 32;
  if (tensor_cores) {
    height = 16 * largest_divisor(a.block_rows / 16, 2);
    width = 8 * largest_divisor(a.block_columns / 8, 4);
  } else {
    const int side = item_size(dtype) > 4 ? 4 : 8;
    width = largest_divisor(a.block_columns, side);
    height = largest_divisor(a.block_rows, width == 1 ? 2 * side : side);
    lanes = params.depth > 32 * pack ? 32 : params.depth > 4 * pack ? 8 : 1;
  }
  entry_kernel(tensor_cores ? "sample_half_blocks" : "sample_entries", "SampleParams", dtype, index,
               a.block_rows, a.block_columns)
      .with({{"height", height}, {"width", width}, {"lanes", lanes}, {"pack", pack}})
      .launch_threads(a.entries * (a.block_rows / height) * (a.block_columns / width) * lanes, params,
                      scratch.stream());
}

}  // namespace tolva::detail::sparse
