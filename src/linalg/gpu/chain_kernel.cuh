// Several steps on tiny matrices in one launch. A thread takes one column in every step, and the threads of a
// matrix lie in one warp, so that a step need only wait for that warp.
#pragma once

#include "linalg/gpu/entries_kernel.cuh"

namespace tolva::detail::linalg {
inline namespace gpu {

template <class T>
TOLVA_DEVICE void multiply_column(const Entries& entries, Index matrix, int j) {
  const Operands<T> operands(entries, matrix, Real<T>{});
  T sums[chained_side] = {};
  // No branch comes between the loads, so that they wait for memory together.
#pragma unroll
  for (int k = 0; k < chained_side; ++k) {
    T right = k < entries.length ? operands.template read<T>(entries.second, k, j) : T{};
    if (entries.conjugate_second) right = conjugated(right);
    if (entries.diagonal.data != nullptr && k < entries.length)
      right = times(operands.template read<T>(entries.diagonal, 0, k), right);
#pragma unroll
    for (int i = 0; i < chained_side; ++i) {
      const T left = i < entries.rows && k < entries.length ? operands.input(i, k) : T{};
      sums[i] = add_product(sums[i], left, right);
    }
  }
  const Strided& out = entries.out;
  T* const column = static_cast<T*>(out.data) + matrix * out.batch + j * out.column;
#pragma unroll
  for (int i = 0; i < chained_side; ++i) {
    if (i >= entries.rows) break;
    const T term = static_cast<Real<T>>(entries.target) * sums[i];
    column[i * out.row] = entries.adds ? column[i * out.row] + term : term;
  }
}

template <class T, Formula formula>
TOLVA_DEVICE void take_link(const Entries& entries, Index matrix, int column) {
  if (matrix < entries.batch && column < entries.columns) {
    if constexpr (formula == Formula::product) {
      multiply_column<T>(entries, matrix, column);
    } else {
      visit_formula<T>(formula,
                       [&]<class F>() { write_strip(F{{entries, matrix}}, 0, entries.rows, column); });
    }
  }
  __syncwarp();
}

template <int length>
struct Chain {
  Entries links[length];
};

/// A block has a row of threads for each of its matrices.
template <class T, Formula... formulas>
TOLVA_DEVICE void take_links(const Chain<sizeof...(formulas)>& chain) {
  const Index matrix = Index{blockIdx.x} * blockDim.y + threadIdx.y;
  const Entries* link = chain.links;
  (take_link<T, formulas>(*link++, matrix, static_cast<int>(threadIdx.x)), ...);
}

}  // namespace gpu
}  // namespace tolva::detail::linalg
