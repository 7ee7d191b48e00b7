// A thread to a strip of one column, long enough to pay for its look at all of the matrix's values.
#pragma once

#include "linalg/solver/formulas.cuh"

namespace tolva::detail::linalg {
inline namespace gpu {

template <class T, Formula formula>
TOLVA_DEVICE void write_strips(const Entries& entries) {
  const int strip = entries.strip;
  const int strips = (entries.rows + strip - 1) / strip;
  const Index total = entries.batch * strips * entries.columns;
  for (Index item = Index{blockIdx.x} * blockDim.x + threadIdx.x; item < total;
       item += Index{gridDim.x} * blockDim.x) {
    const Index line = item / entries.columns;
    const int column = static_cast<int>(item - line * entries.columns);
    const Index matrix = line / strips;
    const int top = static_cast<int>(line - matrix * strips) * strip;
    const int bottom = entries.rows - top < strip ? entries.rows : top + strip;
    visit_formula<T>(
        formula, [&]<class F>() { write_entries(F{{entries, matrix}}, top, bottom, column, column + 1); });
  }
}

}  // namespace gpu
}  // namespace tolva::detail::linalg
