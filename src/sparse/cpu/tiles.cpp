#include "sparse/cpu/tiles.hpp"

#include <algorithm>
#include <cstring>

namespace tolva::detail::sparse {
namespace {

template <class T>
void add_arrays(void* target, const void* source, std::size_t bytes) {
  T* sums = static_cast<T*>(target);
  const T* terms = static_cast<const T*>(source);
#pragma omp simd
  for (std::size_t i = 0; i < bytes / sizeof(T); ++i) sums[i] += terms[i];
}

}  // namespace

TileMover::TileMover(const Product& product)
    : product_(product),
      sum_type_(accumulator_type(product.dtype)),
      widen_(product.dtype, sum_type_),
      narrow_(sum_type_, product.dtype) {}

std::int64_t TileMover::column_offset(const Strided& operand, std::int64_t column) const {
  const auto& extents = product_.params.extents;
  if (column < extents[0]) return column * operand.column_strides[0];
  std::int64_t offset = 0;
  for (int mode = 0; mode < column_modes; ++mode) {
    offset += column % extents[mode] * operand.column_strides[mode];
    column /= extents[mode];
  }
  return offset;
}

void TileMover::move(const Strided& operand, DType type, const Mover& mover, bool into_tile,
                     const Window& window, void* tile) const {
  const std::int64_t extent = product_.params.extents[0];
  for (std::int64_t done = 0; done < window.columns;) {
    const std::int64_t column = window.first_column + done;
    const std::int64_t run = std::min(window.columns - done, extent - column % extent);
    void* outside =
        advanced(operand.data, window.first_row * operand.row_stride + column_offset(operand, column), type);
    void* inside = advanced(tile, done, sum_type_);
    if (into_tile) {
      mover({outside, inside, window.rows, run, operand.row_stride, operand.column_strides[0], window.pitch,
             1});
    } else {
      mover({inside, outside, window.rows, run, window.pitch, 1, operand.row_stride,
             operand.column_strides[0]});
    }
    done += run;
  }
}

void TileMover::pack_x(const Window& window, void* tile) const {
  move(product_.params.x, product_.dtype, widen_, true, window, tile);
}

void TileMover::add_bias(const Window& window, void* tile) const {
  const std::size_t bytes = window.rows * window.pitch * item_size(sum_type_);
  alignas(64) std::byte bias[tile_bytes];
  if (window.columns < window.pitch) std::memset(bias, 0, bytes);
  move(product_.params.bias, product_.dtype, widen_, true, window, bias);
  const DType real = real_type(sum_type_);
  if (real == DType::float32) return add_arrays<float>(tile, bias, bytes);
  if (real == DType::float64) return add_arrays<double>(tile, bias, bytes);
  (real == DType::uint32 ? add_arrays<std::uint32_t> : add_arrays<std::uint64_t>)(tile, bias, bytes);
}

void TileMover::apply_epilogue(const Window& window, void* tile) const {
  const std::int64_t count = window.rows * window.pitch;
  alignas(64) std::byte arguments[max_fused_tensors][tile_bytes];
  for (int slot = 0; slot < product_.epilogue->tensor_count(); ++slot) {
    if (window.columns < window.pitch) std::memset(arguments[slot], 0, count * item_size(sum_type_));
    const DType type = product_.tensor_types[slot];
    move(product_.params.tensors[slot], type, Mover(type, sum_type_), true, window, arguments[slot]);
  }
  const auto apply = [&]<class T>(T* values) {
    std::array<const T*, max_fused_tensors> tensors{};
    for (int slot = 0; slot < max_fused_tensors; ++slot)
      tensors[slot] = reinterpret_cast<const T*>(arguments[slot]);
    product_.epilogue->apply(values, count, tensors.data(), product_.params.scalars);
  };
  sum_type_ == DType::float32 ? apply(static_cast<float*>(tile)) : apply(static_cast<double*>(tile));
}

void TileMover::finish(const Window& window, void* tile) const {
  if (product_.params.bias.data != nullptr) add_bias(window, tile);
  if (product_.epilogue != nullptr) apply_epilogue(window, tile);
  move(product_.params.out, product_.dtype, narrow_, false, window, tile);
}

}  // namespace tolva::detail::sparse
