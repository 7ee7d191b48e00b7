// The memory that one matrix is solved in, and the loops that share it out among a team of threads.
#pragma once

#include "linalg/solver/number.cuh"

namespace tolva::detail::linalg {
inline namespace TOLVA_ISA_NAMESPACE {

template <class T>
struct Slot {
  using R = Real<T>;

  bool hermitian;
  bool vectors;
  int rows;
  int columns;
  /// Row j starts as column j of the matrix and ends as its left vector j.
  T* x;
  Index x_pitch;
  /// The SVD's right vectors, likewise. Without vectors it is one row, of pitch 0.
  T* y;
  Index y_pitch;
  /// The diagonal of the condensed matrix and the entries beside it, each padded with zeros to columns + 2.
  R* d;
  R* e;
  /// 4 * columns numbers that each phase uses in its own way.
  R* scratch;

  TOLVA_DEVICE T* x_row(int j) const { return x + j * x_pitch; }
  TOLVA_DEVICE T* y_row(int j) const { return y + j * y_pitch; }

  // While the matrix is condensed.
  TOLVA_DEVICE T* left_factors() const { return reinterpret_cast<T*>(scratch); }
  TOLVA_DEVICE T* right_factors() const { return left_factors() + columns; }

  // Once it is solved: for row j, its value, its place in the order, and what its vectors are multiplied by.
  TOLVA_DEVICE R& value(int j) const { return scratch[j]; }
  TOLVA_DEVICE R& place(int j) const { return scratch[columns + j]; }
  TOLVA_DEVICE R& left_sign(int j) const { return scratch[2 * columns + j]; }
  TOLVA_DEVICE R& right_sign(int j) const { return scratch[3 * columns + j]; }
};

/// The team of one. A team has `size` threads. To work on many rows it forms `groups` of `split` threads, a
/// row to a group. Its sums and maxima are barriers too.
struct Alone {
  static constexpr int size = 1;
  static constexpr int rank = 0;
  static constexpr int groups = 1;
  static constexpr int group = 0;
  static constexpr int split = 1;
  static constexpr int part = 0;

  TOLVA_DEVICE void sync() const {}
  TOLVA_DEVICE void sync_group() const {}
  template <class R>
  TOLVA_DEVICE R sum(R value) const {
    return value;
  }
  template <class R>
  TOLVA_DEVICE R maximum(R value) const {
    return value;
  }
  template <class T>
  TOLVA_DEVICE T sum_group(T value) const {
    return value;
  }
};

/// Folds `sum = add(sum, i)` over i = begin, begin + step, ... below `end`, in four independent chains.
template <class Sum, int step, class Add>
TOLVA_DEVICE Sum fold_run(int begin, int end, Add add) {
  Sum sum{};
  if constexpr (!fixed_size) {
    Sum second{};
    Sum third{};
    Sum fourth{};
    TOLVA_LOOP
    for (; begin < end - 3 * step; begin += 4 * step) {
      sum = add(sum, begin);
      second = add(second, begin + step);
      third = add(third, begin + 2 * step);
      fourth = add(fourth, begin + 3 * step);
    }
    if (begin < end) sum = add(sum, begin);
    if (begin < end - step) second = add(second, begin + step);
    if (begin < end - 2 * step) third = add(third, begin + 2 * step);
    return (sum + second) + (third + fourth);
  } else {
    TOLVA_LOOP
    for (int i = begin; i < end; i += step) sum = add(sum, i);
    return sum;
  }
}

template <class Sum, int step, class Add>
TOLVA_DEVICE Sum fold(int begin, int end, Add add) {
  if constexpr (sum_block == 0) {
    return fold_run<Sum, step>(begin, end, add);
  } else {
    Sum sum{};
    for (; begin < end; begin += sum_block) {
      sum = sum + fold_run<Sum, step>(begin, end - begin < sum_block ? end : begin + sum_block, add);
    }
    return sum;
  }
}

/// Sets target[i * stride] = value(i) for i = begin, begin + step, ... below `end`. Four values are read
/// before any is stored, since the compiler cannot know that they do not overlap.
template <int step, class T, class Value>
TOLVA_DEVICE void assign(T* target, Index stride, int begin, int end, Value value) {
  if constexpr (!fixed_size && !has_lanes<Real<T>>) {
    TOLVA_LOOP
    for (; begin < end - 3 * step; begin += 4 * step) {
      const T values[] = {value(begin), value(begin + step), value(begin + 2 * step),
                          value(begin + 3 * step)};
      T* const run = target + begin * stride;
      run[0] = values[0];
      run[step * stride] = values[1];
      run[2 * step * stride] = values[2];
      run[3 * step * stride] = values[3];
    }
    if (begin >= end) return;
    const T first = value(begin);
    const T second = begin < end - step ? value(begin + step) : T{};
    if (begin < end - 2 * step) target[(begin + 2 * step) * stride] = value(begin + 2 * step);
    if (begin < end - step) target[(begin + step) * stride] = second;
    target[begin * stride] = first;
  } else {
    TOLVA_LOOP
    for (int i = begin; i < end; i += step) target[i * stride] = value(i);
  }
}

}  // namespace TOLVA_ISA_NAMESPACE
}  // namespace tolva::detail::linalg
