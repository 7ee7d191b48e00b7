// A team of threads to a matrix.
//
// The teams condense their matrices. The iteration that follows is a serial recurrence, so then the roles
// change: each of the block's first threads runs the recurrence of one matrix, a sweep ahead, while all other
// warps apply the last sweep's rotations to the bases, a column to a thread.
#pragma once

#include "linalg/cuda/block.cuh"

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

/// Applies a sweep's rotations of rows first to last to one column. `ahead` rows are read at a time.
template <int ahead, class T>
TOLVA_DEVICE void turn_column(T* column, Index pitch, const Rotation<Real<T>>* turns, int first, int last) {
  if (first >= last) return;
  column += first * pitch;
  turns += first;
  T carry = *column;
  const auto turn = [&](T& target, Rotation<Real<T>> rotation, T below) {
    target = rotation.c * carry + rotation.s * below;
    carry = rotation.c * below - rotation.s * carry;
  };
  int left = last - first;
#pragma unroll 1
  for (; left >= ahead; left -= ahead, column += ahead * pitch, turns += ahead) {
    T below[ahead];
    Rotation<Real<T>> rotations[ahead];
#pragma unroll
    for (int k = 0; k < ahead; ++k) {
      below[k] = column[(k + 1) * pitch];
      rotations[k] = turns[k];
    }
#pragma unroll
    for (int k = 0; k < ahead; ++k) turn(column[k * pitch], rotations[k], below[k]);
  }
#pragma unroll 1
  for (; left > 0; --left, column += pitch, ++turns) turn(*column, *turns, column[pitch]);
  *column = carry;
}

/// Where a sweep's rotations wait. There are two buffers: one is filled while the other is applied.
template <class T>
TOLVA_DEVICE Rotation<Real<T>>* rotations_of(const Slot<T>& slot, Side side, int buffer) {
  return reinterpret_cast<Rotation<Real<T>>*>(slot.scratch) +
         (2 * static_cast<int>(side) + buffer) * slot.columns;
}

/// Does the items from `item` on, in steps of `step`, and returns what is left of the last step.
template <Side side, class Config>
TOLVA_DEVICE int turn_bases(const Block<Config>& block, int buffer, int item, int step) {
  constexpr bool left = side == Side::left;
  constexpr int bound = left ? Config::x_width : Config::y_width;
  constexpr bool is_near = left ? Config::x_shared : Config::y_shared;
  constexpr int ahead = is_near || sizeof(typename Config::Element) > 8 ? 4 : 8;
  const int length = left ? block.rows : block.columns;
  const unsigned width = bound > 0 ? bound : length;
  const int items = block.matrices * width;
#pragma unroll 1
  for (; item < items; item += step) {
    const int matrix = item / width;
    const int column = item % width;
    if (column >= length) continue;
    const auto slot = block.slot(matrix);
    const int* const range = block.range(matrix, buffer);
    turn_column<ahead>((left ? slot.x : slot.y) + column, left ? slot.x_pitch : slot.y_pitch,
                       rotations_of(slot, side, buffer), range[0], range[1]);
  }
  return item - items;
}

template <class Config>
TOLVA_DEVICE void diagonalize_block(const Block<Config>& block) {
  using R = typename Block<Config>::R;
  const int thread = threadIdx.x;
  const bool leads = thread < block.matrices;
  const int leading_warps = (block.matrices + 31) / 32 * 32;
  const int first_helper = leading_warps < static_cast<int>(blockDim.x) ? leading_warps : 0;
  const auto slot = block.slot(leads ? thread : 0);
  __syncthreads();
  Iteration<R> iteration(slot.d, slot.e, leads ? slot.columns : 0, block.problem);

  bool pending = false;
  for (int buffer = 0;; buffer ^= 1) {
    const bool sweeps = leads && iteration.advance();
    if (leads) {
      block.range(thread, buffer)[0] = iteration.first;
      block.range(thread, buffer)[1] = sweeps ? iteration.last : 0;
    }
    if (sweeps) {
      iteration.sweep(Config::hermitian, [&](Side side, int i, Rotation<R> rotation, bool) {
        if constexpr (Config::vectors) rotations_of(slot, side, buffer)[i] = rotation;
      });
    }
    if constexpr (Config::vectors) {
      if (pending && thread >= first_helper) {
        const int helpers = blockDim.x - first_helper;
        const int next = turn_bases<Side::left>(block, buffer ^ 1, thread - first_helper, helpers);
        if constexpr (!Config::hermitian) turn_bases<Side::right>(block, buffer ^ 1, next, helpers);
      }
      pending = __syncthreads_or(sweeps);
    } else {
      pending = sweeps;
    }
    if (!pending) break;
  }
  iteration.finish();
  __syncthreads();
}

template <class Config>
TOLVA_DEVICE void solve_block(const SolverParams& params) {
  using T = typename Config::Element;
  Block<Config> block(params);
  Team<Config::team, Config::split> team(block.partial_sums());
  const int matrix = threadIdx.x / Config::team;
  const Slot<T> slot = block.slot(matrix);
  // With a workspace there are only as many blocks as can run at once.
  for (; block.first < block.problem.batch; block.first += Index{gridDim.x} * block.matrices) {
    block.load();
    const Scaling<Real<T>> scaling = normalize(team, slot, block.problem.reading);
    const Real<T> parity = condense(team, slot, Config::full ? params.arrangement.spare : 0,
                                    [&](int i, int j, T entry) { block.put_left(matrix, i, j, entry); });
    diagonalize_block(block);
    const Real<T> outcome = conclude(team, slot, block.problem, scaling, parity);
    if (team.rank == 0) block.put_outcome(matrix, outcome);
    block.store();
    __syncthreads();
  }
}

}  // namespace gpu
}  // namespace tolva::detail::linalg
