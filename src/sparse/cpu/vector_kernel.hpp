// A sparse matrix times one vector. Only for *.isa.cpp files.
#pragma once

#include <algorithm>

#include "sparse/cpu/arithmetic.hpp"
#include "sparse/cpu/kernels.hpp"

namespace tolva::detail::sparse {
inline namespace TOLVA_ISA_NAMESPACE {

/// The elements of x at four indices, which are loaded two at a time. This beats the gather instructions, and
/// single loads too, since a product with a vector is bound by the number of loads.
template <class T, class Column>
TOLVA_INLINE Vec<T, 4> gather_four(const T* x, const Column* indices) {
  if constexpr (sizeof(Column) == 8) {
    return Vec<T, 4>{x[indices[0]], x[indices[1]], x[indices[2]], x[indices[3]]};
  } else {
    static_assert(std::endian::native == std::endian::little);
    using Single = std::make_unsigned_t<Column>;
    constexpr int bits = 8 * sizeof(Column);
    std::conditional_t<bits == 16, std::uint32_t, std::uint64_t> low;
    decltype(low) high;
    std::memcpy(&low, indices, sizeof(low));
    std::memcpy(&high, indices + 2, sizeof(high));
    return Vec<T, 4>{x[static_cast<Single>(low)], x[low >> bits], x[static_cast<Single>(high)],
                     x[high >> bits]};
  }
}

template <bool strided, class T, class Column>
TOLVA_INLINE T sum_row(const T* values, const Column* indices, std::int64_t entry, std::int64_t end,
                       const T* x, std::int64_t stride) {
  T first{};
  T second{};
  if constexpr (!strided) {
    const auto products = [&](std::int64_t at) {
      Vec<T, 4> four;
      std::memcpy(&four, values + at, sizeof(four));
      return four * gather_four(x, indices + at);
    };
    if (entry + 4 <= end) {
      Vec<T, 4> even{};
      Vec<T, 4> odd{};
      for (; entry + 8 <= end; entry += 8) {
        even += products(entry);
        odd += products(entry + 4);
      }
      if (entry + 4 <= end) {
        even += products(entry);
        entry += 4;
      }
      even += odd;
      first = even[0] + even[2];
      second = even[1] + even[3];
    }
  }
  const auto add = [&](T sum, std::int64_t at) {
    return add_product(values[at], x[indices[at] * (strided ? stride : 1)], sum);
  };
  while (entry + 2 <= end) {
    first = add(first, entry);
    second = add(second, entry + 1);
    entry += 2;
    if constexpr (!strided) break;
  }
  return (entry < end ? add(first, entry) : first) + second;
}

template <bool strided, class T, class I, class Column>
void multiply_entries(const VectorTask& task, const Column* indices) {
  constexpr std::int64_t prefetch_distance = 8;
  const I* indptr = static_cast<const I*>(task.a->indptr) + task.first_row;
  const auto* values = static_cast<const T*>(task.values);
  const auto* x = static_cast<const T*>(task.x);
  const std::int64_t stride = task.x_stride;
  const std::int64_t count = task.end_row - task.first_row;
  const std::uint16_t* order = task.row_order;
  auto* tile = static_cast<T*>(task.tile);
  if (order == nullptr) {
    for (std::int64_t row = 0; row < count; ++row)
      tile[row] = sum_row<strided>(values, indices, indptr[row], indptr[row + 1], x, stride);
    return;
  }
  // The processor cannot foresee the jumps between rows, which matters once a window outgrows L1.
  const std::int64_t prefetch_end = indptr[count] - indptr[0] > 4096 ? count - prefetch_distance : 0;
  for (std::int64_t turn = 0; turn < count; ++turn) {
    if (turn < prefetch_end) {
      const std::int64_t ahead = indptr[order[turn + prefetch_distance]];
      __builtin_prefetch(values + ahead);
      __builtin_prefetch(indices + ahead);
    }
    const std::int64_t row = order[turn];
    tile[row] = sum_row<strided>(values, indices, indptr[row], indptr[row + 1], x, stride);
  }
}

/// The sums of up to a vector of rows of blocks that are one column wide.
template <class T, class I>
Vec<T> sum_down_columns(const I* indices, std::int64_t entries, const T* values, std::int64_t block_size,
                        int rows, const T* x) {
  Vec<T> even{};
  Vec<T> odd{};
  const auto term = [&](std::int64_t entry) {
    const T* column = values + entry * block_size;
    return (rows == lanes<T> ? load(column) : load_first(column, rows)) * broadcast(x[indices[entry]]);
  };
  std::int64_t entry = 0;
  for (; entry + 2 <= entries; entry += 2) {
    even += term(entry);
    odd += term(entry + 1);
  }
  return entry < entries ? even + odd + term(entry) : even + odd;
}

/// The sum of one row of wider blocks.
template <class T, class I>
T sum_along_row(const I* indices, std::int64_t entries, const T* values, std::int64_t block_size,
                std::int64_t width, const T* x) {
  const std::int64_t whole = width / lanes<T> * lanes<T>;
  const int rest = static_cast<int>(width - whole);
  Vec<T> sum{};
  for (std::int64_t entry = 0; entry < entries; ++entry, values += block_size) {
    const T* part = x + indices[entry] * width;
    for (std::int64_t j = 0; j < whole; j += lanes<T>) sum += load(values + j) * load(part + j);
    if (rest > 0) sum += load_first(values + whole, rest) * load_first(part + whole, rest);
  }
  return reduce_add(sum);
}

template <class T, class I>
void multiply_block_vector(const VectorTask& task) {
  const Pattern& a = *task.a;
  const auto* indptr = static_cast<const I*>(a.indptr);
  const auto* x = static_cast<const T*>(task.x);
  const std::int64_t block_size = a.block_rows * a.block_columns;
  std::int64_t block_row = task.first_row / a.block_rows;
  std::int64_t within = task.first_row % a.block_rows;
  for (std::int64_t row = task.first_row; row < task.end_row;) {
    const std::int64_t begin = indptr[block_row];
    const std::int64_t entries = indptr[block_row + 1] - begin;
    const I* indices = static_cast<const I*>(a.indices) + begin;
    const T* values = static_cast<const T*>(task.values) + begin * block_size + within * a.block_columns;
    T* target = static_cast<T*>(task.tile) + (row - task.first_row);
    int rows = 1;
    if (a.block_columns == 1) {
      rows = static_cast<int>(std::min<std::int64_t>({lanes<T>, a.block_rows - within, task.end_row - row}));
      store_first(target, sum_down_columns(indices, entries, values, block_size, rows, x), rows);
    } else {
      *target = sum_along_row(indices, entries, values, block_size, a.block_columns, x);
    }
    row += rows;
    within += rows;
    if (within == a.block_rows) {
      within = 0;
      ++block_row;
    }
  }
}

/// Matrices with blocks must be real.
template <class T, class I>
void multiply_vector(const VectorTask& task) {
  if constexpr (!is_complex_v<T>) {
    if (task.a->block_rows * task.a->block_columns > 1) return multiply_block_vector<T, I>(task);
  }
  const auto* indices = static_cast<const I*>(task.a->indices);
  if constexpr (std::is_floating_point_v<T>) {
    if (task.short_indices != nullptr) return multiply_entries<false, T, I>(task, task.short_indices);
    if (task.x_stride == 1) return multiply_entries<false, T, I>(task, indices);
  }
  multiply_entries<true, T, I>(task, indices);
}

}  // namespace TOLVA_ISA_NAMESPACE
}  // namespace tolva::detail::sparse
