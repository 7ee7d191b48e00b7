// Plans device/permute.cuh.
#include <algorithm>
#include <set>

#include "core/numeric.hpp"
#include "einsum/cuda/box_kernel.hpp"
#include "einsum/cuda/staging.hpp"

namespace tolva::detail::einsum::gpu {
namespace {

constexpr int max_repeats = 16;

class Permutation {
 public:
  explicit Permutation(const Problem& problem)
      : problem_(problem), in_(problem, slot_a, every_mode), out_(problem, slot_out, every_mode) {}

  bool transposes() const { return in_.modes() != out_.modes(); }

  Box start(int bytes) const {
    Box box(problem_.mode_count(), 1);
    grow_box(box, problem_, in_.modes(), out_.modes(),
             bytes / std::max({in_.item_bytes(), out_.item_bytes(), 4}));
    return box;
  }

  /// Boxes are counted in `sized`: the problem itself, or one with rounded extents.
  double cycles(const Box& box, const Problem& sized, int threads) const {
    const double elements = volume(in_.modes(), box);
    if (elements * in_.item_bytes() > 32 * 1024) return impossible;
    Work work{box_count(sized, box, false), threads, 48, elements * in_.item_bytes() * 1.1};
    for (const Footprint* side : {&in_, &out_}) {
      const int width = side->width(box);
      const int active = walk_threads(side->modes(), box, width, threads);
      if (elements > max_repeats * width * active) return impossible;
      const double padded = elements * round_up(active, 32) / active;
      work.add_traffic(*side, box, padded, width, 1, side == &out_);
    }
    work.load_store_cycles += elements / 32 * 2.5;
    work.instructions += elements / 32 * 2 + threads / 32.0 * (40 + 20 * problem_.mode_count());
    return work.cycles(*problem_.device);
  }

  void schedule(const Box& box, int threads, Schedule& schedule) const {
    const Walk load = make_walk(in_.modes(), box, in_.width(box), threads);
    const Walk store = make_walk(out_.modes(), box, out_.width(box), threads);
    const int modes = problem_.mode_count();
    const Staging staging = plan_staging(box, in_.item_bytes(), load.modes, warp_access(load, modes),
                                         store.modes, warp_access(store, modes));
    BoxKernel kernel(problem_, box, store, threads);
    kernel.alias("In", kernel.tensor_type(slot_a, load));
    kernel.alias("Load", kernel.walk_type(load, staging.strides));
    kernel.constant("write_stride", staging.write_stride);
    kernel.constant("read_stride", staging.read_stride);
    kernel.schedule({.kernel = "permute",
                     .header = "permute",
                     .store_local = staging.strides,
                     .shared_bytes = staging.size * in_.item_bytes()},
                    schedule);
  }

 private:
  static constexpr auto every_mode = [](const Loop&) { return true; };

  const Problem& problem_;
  Footprint in_;
  Footprint out_;
};

}  // namespace

void propose_permute(const Problem& problem, bool thorough, Candidates& candidates) {
  if (problem.has(slot_b) || problem.sums()) return;
  const Permutation permutation(problem);
  if (!permutation.transposes()) return;
  const auto sides = candidate_sides(problem, 512);
  const Problem rounded = with_rounded_extents(problem);
  std::set<std::pair<Box, int>> seen;
  for (const int threads : thorough ? std::vector{256, 128, 512} : std::vector{256, 512}) {
    for (const int bytes : {16384, 4096}) {
      Box box = permutation.start(bytes);
      const auto offer = [&] {
        if (!seen.emplace(box, threads).second) return;
        candidates.push_back({permutation.cycles(box, problem, threads), [=](Schedule& schedule) {
                                Permutation(problem).schedule(box, threads, schedule);
                              }});
      };
      if (thorough) offer();
      refine_box(box, sides, [&](const Box& trial) { return permutation.cycles(trial, rounded, threads); });
      offer();
    }
  }
}

}  // namespace tolva::detail::einsum::gpu
