// The time loop round a printed step that works on whole rows.
//
// A Body has Inputs (what one step reads) and a State (what is replayed), and the members start(), read(),
// step(), sum_groups() and finish(), with checkpoint() going forwards and place(), restart(), restore(),
// advance() and add_up() going backwards.
#pragma once

#include "kernel/gpu/row_position.cuh"
#include "kernel/gpu/row_reduce.cuh"

namespace tolva::device::kernel {

template <class Shape, class Body>
class RowLoop {
  static constexpr int interval = Shape::checkpoint_interval;
  static constexpr int chunk = Shape::chunk;

 public:
  TOLVA_DEVICE RowLoop(const RowArguments<Shape>& arguments, uint64 tile) : at_(arguments, tile) {}

  TOLVA_DEVICE void run() {
    body_.start(at_);
    const int64 runs = (at_.steps() + interval - 1) / interval;
#pragma unroll 1
    for (int64 done = 0; done < runs; ++done) {
      const int64 run = Shape::backward ? runs - 1 - done : done;
      const int64 left = at_.steps() - run * interval;
      if constexpr (!Shape::backward) {
        if (run > 0) body_.checkpoint(at_, run - 1);
      }
      if (chunk > 1 && left >= interval) {
        take_steps<chunk>(run, interval);
      } else {
        take_steps<1>(run, left < interval ? int(left) : interval);
      }
    }
    if (at_.sweep() == 0) body_.finish(at_);
  }

 private:
  /// The steps from one checkpoint to the next. With several `copies` of a step, all loads are issued first.
  template <int copies>
  TOLVA_DEVICE void take_steps(int64 run, int count) {
    const int64 time = run * interval;
    typename Body::Inputs loaded[copies];
    if constexpr (copies > 1) {
#pragma unroll
      for (int k = 0; k < copies; ++k) loaded[k] = body_.read(at_, time + k);
    }
    const auto inputs = [&](int k) { return copies > 1 ? loaded[k] : body_.read(at_, time + k); };
    if constexpr (Shape::backward) {
      // Bare arrays of the unrolled and the rolled loop would be merged, and both live in local memory.
      struct {
        typename Body::State states[interval];
      } replay;
#pragma unroll
      for (int k = 0; k < interval; ++k) body_.place(at_, k, replay.states[k]);
      if (run == 0) {
        body_.restart(at_, replay.states[0]);
      } else {
        body_.restore(at_, run - 1, replay.states[0]);
      }
#pragma unroll copies
      for (int k = 1; k < count; ++k)
        body_.advance(at_, inputs(k - 1), replay.states[k - 1], replay.states[k]);
#pragma unroll copies
      for (int k = count - 1; k >= 0; --k) {
        body_.step(at_, time + k, inputs(k), replay.states[k]);
        if (Shape::groups > 0 && (k & (Shape::group_steps - 1)) == 0) {
          __syncthreads();
          body_.sum_groups(at_, time + k);
          __syncthreads();
        }
      }
      body_.add_up(at_);
    } else {
#pragma unroll copies
      for (int k = 0; k < count; ++k) body_.step(at_, time + k, inputs(k), {});
    }
  }

  RowPosition<Shape> at_;
  Body body_;
};

template <class Shape, class Body>
TOLVA_DEVICE void run_rows(const RowArguments<Shape>& arguments) {
#pragma unroll 1
  for (uint64 tile = blockIdx.x; tile < arguments.tiles; tile += gridDim.x)
    RowLoop<Shape, Body>(arguments, tile).run();
}

}  // namespace tolva::device::kernel
