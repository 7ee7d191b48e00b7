// A sparse matrix times one vector. Only for *.isa.cpp files.
#pragma once

#include <algorithm>

#include "sparse/cpu/arithmetic.hpp"
#include "sparse/cpu/kernels.hpp"

namespace tolva::detail::sparse {
inline namespace TOLVA_ISA_NAMESPACE {

/// Scalar loads beat the gather instructions on most processors. Four sums hide the latency of adding.
template <bool strided, class T, class I, class Column>
void multiply_entries(const VectorTask& task, const Column* indices) {
  const I* indptr = static_cast<const I*>(task.a->indptr) + task.first_row;
  const auto* values = static_cast<const T*>(task.values);
  const auto* x = static_cast<const T*>(task.x);
  const std::int64_t stride = strided ? task.x_stride : 1;
  const std::uint16_t* order = task.row_order;
  auto* tile = static_cast<T*>(task.tile);
  for (std::int64_t turn = 0, count = task.end_row - task.first_row; turn < count; ++turn) {
    const std::int64_t row = order != nullptr ? order[turn] : turn;
    std::int64_t entry = indptr[row];
    const std::int64_t end = indptr[row + 1];
    const auto add = [&](T& sum, int ahead) {
      sum = add_product(values[entry + ahead], x[indices[entry + ahead] * stride], sum);
    };
    T first{};
    T second{};
    if (entry + 4 <= end) {
      T third{};
      T fourth{};
      do {
        add(first, 0);
        add(second, 1);
        add(third, 2);
        add(fourth, 3);
        entry += 4;
      } while (entry + 4 <= end);
      first += third;
      second += fourth;
    }
    if (entry + 2 <= end) {
      add(first, 0);
      add(second, 1);
      entry += 2;
    }
    if (entry < end) add(first, 0);
    tile[row] = first + second;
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
