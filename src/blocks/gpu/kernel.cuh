// A whole pass in one launch: each block of threads looks its job up in a table.
#pragma once

#include "blocks/gpu/elements.cuh"
#include "blocks/gpu/tiles.cuh"

namespace tolva::detail::blocks::on_gpu {

/// With no `stages` there are no tiles, whose registers and shared memory would hold the other jobs back.
template <class T, int stages, bool on_tensor_cores>
TOLVA_DEVICE void run_job(const Params& params) {
  const Job job = params.jobs[blockIdx.x];
  const TargetEntry& target = params.targets[job.target];
  if (target.method == Method::by_thread) {
    sum_elements<T, 1, elements_per_thread>(params, target, job.index);
  } else if (target.method == Method::by_warp) {
    sum_elements<T, warp_size, 1>(params, target, job.index);
  } else if constexpr (stages > 0) {
    sum_tile<T, stages, on_tensor_cores>(params, target, job.index);
  }
}

}  // namespace tolva::detail::blocks::on_gpu
