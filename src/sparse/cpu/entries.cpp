// Copies, and the operations that visit each stored entry once, on a CPU.
#include <algorithm>
#include <cstring>

#include "cpu/parallel.hpp"
#include "sparse/cpu/backend.hpp"
#include "sparse/cpu/kernels.hpp"
#include "sparse/cpu/move.hpp"

namespace tolva::detail::sparse {
namespace {

constexpr std::int64_t grain = 1 << 15;

// Runs `body(first, end)` on ranges of block rows that take equal time, given what each scalar costs.
void for_balanced_rows(const Pattern& a, DType index, std::int64_t cost, int threads,
                       FunctionRef<void(std::int64_t, std::int64_t)> body) {
  const double work =
      static_cast<double>(a.entries * a.block_rows * a.block_columns) * static_cast<double>(cost);
  const auto parts = static_cast<std::int64_t>(std::clamp(work / grain, 1.0, 4.0 * threads));
  cpu::parallel_tasks(parts, threads, [&](std::int64_t part, int) {
    body(balanced_start(a, index, part, parts), balanced_start(a, index, part + 1, parts));
  });
}

template <std::size_t size, class I>
void gather_blocks(const GatherParams& params, std::int64_t begin, std::int64_t end) {
  const auto* order = static_cast<const I*>(params.order);
  const auto* source = static_cast<const std::byte*>(params.source);
  const std::int64_t rows = params.rows;
  const std::int64_t columns = params.columns;
  std::byte* target = static_cast<std::byte*>(params.target) + begin * rows * columns * size;
  if (rows * columns == 1) {
    for (std::int64_t entry = begin; entry < end; ++entry, target += size) {
      std::memcpy(target, source + order[entry] * size, size);
    }
    return;
  }
  for (std::int64_t entry = begin; entry < end; ++entry) {
    const std::byte* block = source + order[entry] * rows * columns * size;
    for (std::int64_t j = 0; j < columns; ++j) {
      for (std::int64_t i = 0; i < rows; ++i, target += size) {
        std::memcpy(target, block + (i * columns + j) * size, size);
      }
    }
  }
}

template <class T, class I>
void scatter_rows(const ScatterParams& params, const I* indices, const I* indptr, std::int64_t first,
                  std::int64_t end) {
  const Pattern& a = params.a;
  const T* value = static_cast<const T*>(params.values) + indptr[first] * a.block_rows * a.block_columns;
  for (std::int64_t row = first; row < end; ++row) {
    for (std::int64_t entry = indptr[row]; entry < indptr[row + 1]; ++entry) {
      T* corner = static_cast<T*>(params.out) + row * a.block_rows * params.row_stride +
                  indices[entry] * a.block_columns * params.column_stride;
      for (std::int64_t i = 0; i < a.block_rows; ++i) {
        for (std::int64_t j = 0; j < a.block_columns; ++j) {
          corner[i * params.row_stride + j * params.column_stride] += *value++;
        }
      }
    }
  }
}

}  // namespace

const Backend& cpu_backend() {
  static const auto* const instance = new CpuBackend;
  return *instance;
}

void CpuBackend::copy(const Copy& copy, Scratch& /*scratch*/) const {
  const Mover mover(copy.from, copy.to, copy.conj);
  const Copy::Mode& across = copy.modes[0];
  const Copy::Mode& down = copy.modes[1];
  const std::int64_t width = std::min(across.extent, down.source_stride == 1 ? 64 : grain / 8);
  const std::int64_t height = std::min(down.extent, grain / 8 / width);
  const std::int64_t tiles_across = ceil_div(across.extent, width);
  const std::int64_t tiles_down = ceil_div(down.extent, height);
  const std::span outer = std::span(copy.modes).subspan(2);
  std::int64_t tiles = tiles_across * tiles_down;
  for (const Copy::Mode& mode : outer) tiles *= mode.extent;

  cpu::parallel_for(tiles, ceil_div(grain, width * height), [&](std::int64_t begin, std::int64_t end) {
    for (std::int64_t tile = begin; tile < end; ++tile) {
      const std::int64_t column = tile % tiles_across * width;
      const std::int64_t row = tile / tiles_across % tiles_down * height;
      std::int64_t source = row * down.source_stride + column * across.source_stride;
      std::int64_t target = row * down.target_stride + column * across.target_stride;
      std::int64_t rest = tile / tiles_across / tiles_down;
      for (const Copy::Mode& mode : outer) {
        source += rest % mode.extent * mode.source_stride;
        target += rest % mode.extent * mode.target_stride;
        rest /= mode.extent;
      }
      mover({advanced(copy.source, source, copy.from), advanced(copy.target, target, copy.to),
             std::min(height, down.extent - row), std::min(width, across.extent - column), down.source_stride,
             across.source_stride, down.target_stride, across.target_stride});
    }
  });
}

void CpuBackend::gather(const GatherParams& params, DType dtype, DType index, Scratch& scratch) const {
  if (!scratch.live()) return;
  const auto kernel = visit_dtype(dtype, [&]<class T>() {
    return index == DType::int32 ? gather_blocks<sizeof(T), std::int32_t>
                                 : gather_blocks<sizeof(T), std::int64_t>;
  });
  cpu::parallel_for(params.entries, ceil_div<std::int64_t>(grain, params.rows * params.columns),
                    [&](std::int64_t begin, std::int64_t end) { kernel(params, begin, end); });
}

void CpuBackend::scatter(const ScatterParams& params, DType dtype, DType index, Scratch& scratch) const {
  if (!scratch.live()) return;
  for_balanced_rows(params.a, index, 1, scratch.threads(), [&](std::int64_t first, std::int64_t end) {
    visit_pattern(params.a, index, [&](const auto* indices, const auto* indptr) {
      visit_dtype(dtype, [&]<class T>() {
        if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool>) {
          scatter_rows<std::make_unsigned_t<T>>(params, indices, indptr, first, end);
        } else if constexpr (std::is_floating_point_v<T> || is_complex_v<T>) {
          scatter_rows<T>(params, indices, indptr, first, end);
        }
      });
    });
  });
}

void CpuBackend::sample(const SampleParams& params, DType dtype, DType index, Scratch& scratch) const {
  if (!scratch.live()) return;
  const auto kernel = TOLVA_DISPATCH(kernels)(dtype, index).sample;
  for_balanced_rows(params.a, index, 1 + params.depth / 8, scratch.threads(),
                    [&](std::int64_t first, std::int64_t end) { kernel(params, first, end); });
}

}  // namespace tolva::detail::sparse
