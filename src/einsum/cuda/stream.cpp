// Plans device/stream.cuh.
#include <algorithm>
#include <cmath>
#include <set>

#include "core/message.hpp"
#include "core/numeric.hpp"
#include "cuda/kernel.hpp"
#include "einsum/cuda/box_kernel.hpp"
#include "einsum/cuda/stream_shape.hpp"

namespace tolva::detail::einsum::gpu {
namespace {

int block_threads(const StreamShape& shape) { return round_up(shape.threads().count, 32); }

/// How many aligned pieces of `piece_bytes` the first warp touches with one access.
double pieces_touched(const Problem& problem, int slot, const Walk& walk, int piece_bytes) {
  std::vector<std::int64_t> pieces;
  for (int lane = 0; lane < std::min(32, walk.threads.count); ++lane) {
    std::int64_t offset = 0;
    for (const Digit& digit : walk.threads.digits) {
      offset += std::int64_t{lane / digit.divisor % digit.size} * digit.step *
                problem.loops[digit.mode].stride[slot];
    }
    pieces.push_back(offset * item_size(problem.tensors[slot].dtype) / piece_bytes);
  }
  std::ranges::sort(pieces);
  return static_cast<double>(std::unique(pieces.begin(), pieces.end()) - pieces.begin());
}

Work estimate(const Problem& problem, const StreamShape& shape, int splits) {
  const Box& box = shape.box();
  const double steps = std::ceil(box_count(problem, box, true) / splits);
  Work work{box_count(problem, box, false) * splits, block_threads(shape)};
  const double warps = work.threads / 32.0;
  std::vector<int> slots = shape.inputs();
  slots.push_back(slot_out);
  for (const int slot : slots) {
    const Footprint& tensor = shape.footprint(slot);
    const Walk walk = shape.walk(slot);
    const bool writes = slot == slot_out;
    const double times = writes ? 1 : steps;
    const double accesses = warps * walk.repeats.count * times;
    const double run = tensor.run_bytes(box);
    // L1 gathers a block's reads, but each warp's store goes on to L2 by itself.
    double spread = tensor.sector_bytes(run) / run;
    if (writes) {
      const int access_bytes = walk.width * tensor.item_bytes();
      spread = std::max(spread, pieces_touched(problem, slot, walk, 32) * 32 /
                                    (pieces_touched(problem, slot, walk, access_bytes) * access_bytes));
    }
    work.add_memory(tensor, run, spread - 1, writes);
    work.l2_bytes += times * volume(tensor.modes(), box) * tensor.item_bytes() * spread;
    work.load_store_cycles +=
        accesses * std::max(pieces_touched(problem, slot, walk, 128), walk.width * tensor.item_bytes() / 8.0);
    work.instructions += 5 * accesses;
    if (!writes || !problem.copies())
      work.registers += walk.repeats.count * ceil_div(walk.width * tensor.item_bytes(), 4);
  }
  const double terms = steps * shape.points().count * work.threads;
  work.math_cycles = problem.copies() ? 0 : terms / scalar_rate(problem.sum_type(), *problem.device);
  work.instructions += terms / 32 * (is_complex(problem.sum_type()) ? 4 : 1) +
                       warps * (20 + 10 * problem.mode_count() + 15 * steps);
  work.round_trips = steps;
  return work;
}

void schedule_stream(const Problem& problem, const Problem& unsplit, StreamOptions options, int splits,
                     Schedule& schedule) {
  const StreamShape shape(unsplit, options);
  const Walk store = shape.walk(slot_out);
  const Digits points = shape.points();
  BoxKernel kernel(problem, shape.box(), store, block_threads(shape));
  std::string inputs;
  for (const int slot : shape.inputs()) {
    const Walk walk = shape.walk(slot);
    inputs +=
        concat(inputs.empty() ? "" : ", ", "Streamed<", kernel.tensor_type(slot, walk), ", ",
               kernel.walk_type(walk), ", ", BoxKernel::digits_type(points, shape.registers(slot)), ">");
  }
  kernel.alias("Inputs", "List<" + inputs + ">");
  kernel.alias("Value",
               cuda::device_type_name(problem.copies() ? problem.tensors[slot_a].dtype : problem.sum_type()));
  kernel.alias("OutPoints", BoxKernel::digits_type(points, shape.registers(slot_out)));
  kernel.constant("points", points.count);
  kernel.constant("sums", problem.sums() ? 1 : 0);
  kernel.constant("summed_threads", shape.summed_threads());
  const int sum_bytes = store.repeats.count * store.width * item_size(problem.sum_type());
  kernel.schedule({.kernel = "stream",
                   .header = "stream",
                   .details = concat(", ", points.count, " points a thread"),
                   .shared_bytes = shape.summed_threads() >= 32 ? sum_bytes * block_threads(shape) : 0,
                   .splits = splits},
                  schedule);
}

}  // namespace

void propose_stream(const Problem& problem, bool thorough, Candidates& candidates) {
  std::vector<StreamOptions> variants = {{256, 64, 8}, {256, 32, 4}, {128, 64, 16}, {256, 128, 8}};
  if (thorough) variants.insert(variants.end(), {{256, 16, 8}, {128, 32, 8}, {512, 64, 4}});
  std::set<std::pair<Box, int>> seen;
  for (const StreamOptions options : variants) {
    const StreamShape shape(problem, options);
    const double steps = box_count(problem, shape.box(), true);
    if (steps >= 0x1p31 || !seen.emplace(shape.box(), shape.threads().count).second) continue;
    Work whole = estimate(problem, shape, 1);
    const Walk store = shape.walk(slot_out);
    if (shape.summed_threads() >= 32) {
      whole.shared_bytes = whole.threads * store.repeats.count * store.width * item_size(problem.sum_type());
    }
    if (whole.resident(*problem.device) == 0) continue;
    for (const int splits : std::set{1, choose_splits(problem, whole, steps, 2)}) {
      const double cycles = (splits == 1 ? whole : estimate(problem, shape, splits)).cycles(*problem.device);
      candidates.push_back({cycles + split_cycles(problem, splits), [=](Schedule& schedule) {
                              schedule_split(problem, splits, schedule, [&](const Problem& part) {
                                schedule_stream(part, problem, options, splits, schedule);
                              });
                            }});
    }
  }
}

}  // namespace tolva::detail::einsum::gpu
