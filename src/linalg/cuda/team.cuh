// The threads that share a matrix.
#pragma once

#include "linalg/cuda/arrangement.cuh"
#include "linalg/solver/slot.cuh"

namespace tolva::detail::linalg {
inline namespace gpu {

/// See Alone. Teams larger than a warp keep step with the others of their block.
template <int threads, int row_threads>
class Team {
 public:
  static constexpr int size = threads;
  static constexpr int split = row_threads;
  static constexpr int groups = size / split;
  static_assert(split <= 32 || split == size);

  const int rank = threadIdx.x % size;
  const int group = rank / split;
  const int part = rank % split;

  TOLVA_DEVICE explicit Team(void* partial_sums) : partial_sums_(partial_sums) {}

  TOLVA_DEVICE void sync() const {
    if constexpr (size > 32) {
      __syncthreads();
    } else {
      __syncwarp();
    }
  }

  TOLVA_DEVICE void sync_group() const {
    if constexpr (split > 32) {
      __syncthreads();
    } else if constexpr (split > 1) {
      __syncwarp(group_lanes());
    }
  }

  template <class R>
  TOLVA_DEVICE R sum(R value) {
    return reduce(value, [](R a, R b) { return a + b; });
  }

  template <class R>
  TOLVA_DEVICE R maximum(R value) {
    return reduce(value, [](R a, R b) { return larger(a, b); });
  }

  template <class T>
  TOLVA_DEVICE T sum_group(T value) {
    if constexpr (is_pair<T>) {
      return {sum_group(value.re), sum_group(value.im)};
    } else if constexpr (split > 32) {
      return sum(value);
    } else {
#pragma unroll
      for (int lanes = split / 2; lanes > 0; lanes /= 2)
        value += device::shuffle_xor(value, lanes, group_lanes());
      return value;
    }
  }

 private:
  TOLVA_DEVICE unsigned group_lanes() const {
    if constexpr (split >= 32) return device::full_warp;
    return ((1U << split % 32) - 1) << (threadIdx.x % 32 - part);
  }

  template <class R, class Join>
  TOLVA_DEVICE R reduce(R value, Join join) {
#pragma unroll
    for (int lanes = (size < 32 ? size : 32) / 2; lanes > 0; lanes /= 2) {
      value = join(value, device::shuffle_xor(value, lanes));
    }
    if constexpr (size > 32) {
      // Two buffers take turns, so that a fast warp cannot overwrite what a slow one still reads.
      buffer_ ^= Arrangement::partial_sums / 2;
      R* const own = static_cast<R*>(partial_sums_) + buffer_ + (threadIdx.x - rank) / 32;
      if (rank % 32 == 0) own[rank / 32] = value;
      __syncthreads();
      value = own[0];
#pragma unroll
      for (int warp = 1; warp < size / 32; ++warp) value = join(value, own[warp]);
    } else {
      __syncwarp();
    }
    return value;
  }

  void* partial_sums_;
  int buffer_ = 0;
};

}  // namespace gpu
}  // namespace tolva::detail::linalg
