// Reductions over a row. Each thread adds its own elements, and then all of its team get the same result.
#pragma once

#include "kernel/gpu/math.cuh"

namespace tolva::device::kernel {

/// Every thread of the block must call it. The order is a fixed tree.
template <class Shape, class Real, class Combine>
TOLVA_DEVICE Real combine_team(Real value, Combine combine) {
  constexpr int in_warp = Shape::team < warp_size ? Shape::team : warp_size;
#pragma unroll
  for (int distance = 1; distance < in_warp; distance *= 2)
    value = combine(value, shuffle_xor(value, distance));
  if constexpr (Shape::team > warp_size) {
    constexpr int warps = Shape::team / warp_size;
    __shared__ Real of_warps[Shape::block / warp_size];
    if (threadIdx.x % warp_size == 0) of_warps[threadIdx.x / warp_size] = value;
    __syncthreads();
    value = of_warps[threadIdx.x / Shape::team * warps + threadIdx.x % warps];
    __syncthreads();
#pragma unroll
    for (int distance = 1; distance < warps; distance *= 2)
      value = combine(value, shuffle_xor(value, distance));
  }
  return value;
}

template <class Shape>
class RowSum {
  using Real = typename Shape::Real;

 public:
  TOLVA_DEVICE void add(bool counts, Real term) {
    term = counts ? term : 0;
    if (Shape::compensated) error_ += op::add_error(total_, term);
    total_ += term;
  }

  TOLVA_DEVICE Real result() const {
    return combine_team<Shape>(Shape::compensated ? total_ + error_ : total_,
                               [](Real a, Real b) { return a + b; });
  }

 private:
  Real total_ = 0;
  Real error_ = 0;
};

template <class Shape>
class RowMax {
  using Real = typename Shape::Real;

 public:
  TOLVA_DEVICE void add(bool counts, Real term) { most_ = counts ? op::max(most_, term) : most_; }

  TOLVA_DEVICE Real result() const {
    const Real most = combine_team<Shape>(most_, [](Real a, Real b) { return op::max(a, b); });
    // Where 0 ties with -0, the threads of a warp may have chosen differently.
    return shuffle(most, 0, Shape::team < warp_size ? Shape::team : warp_size);
  }

 private:
  Real most_ = Real(__uint_as_float(0xff800000U));
};

}  // namespace tolva::device::kernel
