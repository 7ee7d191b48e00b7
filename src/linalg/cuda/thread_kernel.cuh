// A thread to a matrix, which it solves in registers. Shared memory only lets loads and stores coalesce.
#pragma once

#define TOLVA_FIXED_SIZE 1
#include "linalg/cuda/block.cuh"

namespace tolva::detail::linalg {
inline namespace gpu {

template <int rows, int columns, class T>
TOLVA_DEVICE void copy_rows(T* target, const T* source) {
#pragma unroll
  for (int k = 0; k < rows * columns; ++k) target[k] = source[k];
}

template <class Config>
TOLVA_DEVICE void solve_block(const SolverParams& params) {
  using T = typename Config::Element;
  using R = Real<T>;
  constexpr int m = Config::rows;
  constexpr int n = Config::columns;
  const Block<Config> block(params);
  block.load();

  const int matrix = threadIdx.x;
  const Slot<T> staged = block.slot(matrix);
  T x[(n + Config::full) * m];
  T y[n * n];
  R d[n + 2];
  R e[n + 2];
  T factors[2 * n];
  Slot<T> slot{Config::hermitian, Config::vectors, m, n, x, m, y, n, d, e, reinterpret_cast<R*>(factors)};
  copy_rows<n, m>(x, staged.x);

  Alone alone;
  const Scaling<R> scaling = normalize(alone, slot, block.problem.reading);
  const R parity = condense(alone, slot, Config::full,
                            [&](int i, int j, T entry) { block.put_left(matrix, i, j, entry); });
  diagonalize(slot, block.problem);
  slot.scratch = staged.scratch;
  block.put_outcome(matrix, conclude(alone, slot, block.problem, scaling, parity));

  if constexpr (Config::vectors) copy_rows<n, m>(staged.x, x);
  if constexpr (Config::vectors && !Config::hermitian) copy_rows<n, n>(staged.y, y);
  block.store();
}

}  // namespace gpu
}  // namespace tolva::detail::linalg
