// Sums the elements of a target straight from global memory: for all that is not a matrix product.
#pragma once

#include "blocks/gpu/walk.cuh"
#include "gpu/device/carry.cuh"

namespace tolva::detail::blocks::on_gpu {

/// A `team` of lanes shares the terms of `count` elements.
template <class T, int team, int count>
TOLVA_DEVICE void sum_elements(const Params& params, const TargetEntry& target, int job) {
  constexpr int teams = block_threads / team;
  constexpr int terms_per_run = 64;
  const int64 first = int64{job} * teams * count + threadIdx.x / team;
  const int64 last = target.batch_count - 1;
  if (first > last) return;

  T sums[count] = {};
  T totals[count] = {};
  int terms_in_run = 0;
#pragma unroll 1
  for (int index = 0; index < target.pairs; ++index) {
    const PairEntry pair = params.pairs[target.first_pair + index];
    int64 a_starts[count];
    int64 b_starts[count];
#pragma unroll
    for (int item = 0; item < count; ++item) {
      // Items past the end repeat the last element, and are not stored.
      const int64 element = first + item * teams < last ? first + item * teams : last;
      a_starts[item] = pair.a.offset + offset_at(params, pair.a.batch, element);
      b_starts[item] = pair.b.offset + offset_at(params, pair.b.batch, element);
    }
#pragma unroll 1
    for (int64 term = threadIdx.x % team; term < pair.terms; term += team) {
      const int64 a_term = offset_at(params, pair.a.terms, term);
      const int64 b_term = offset_at(params, pair.b.terms, term);
#pragma unroll
      for (int item = 0; item < count; ++item) {
        const T a = conjugate_if(params.conj_a, static_cast<const T*>(params.a)[a_starts[item] + a_term]);
        if (params.b == nullptr) {
          sums[item] += a;
        } else {
          const T b = conjugate_if(params.conj_b, static_cast<const T*>(params.b)[b_starts[item] + b_term]);
          sums[item] = multiply_add(a, b, sums[item]);
        }
      }
      if (++terms_in_run < terms_per_run) continue;
      terms_in_run = 0;
#pragma unroll
      for (int item = 0; item < count; ++item) carry_over(sums[item], totals[item]);
    }
  }

#pragma unroll
  for (int item = 0; item < count; ++item) {
    T sum = totals[item] + sums[item];
#pragma unroll
    for (int lanes = team / 2; lanes > 0; lanes /= 2) sum += shuffle_xor(sum, lanes);
    const int64 element = first + item * teams;
    if (element <= last && threadIdx.x % team == 0)
      start_of<T>(params, target)[offset_at(params, target.batch, element)] = sum;
  }
}

}  // namespace tolva::detail::blocks::on_gpu
