// Searches the direct kernel's engines and boxes.
#include <algorithm>
#include <set>
#include <tuple>

#include "core/numeric.hpp"
#include "einsum/cuda/direct_kernel.hpp"

namespace tolva::detail::einsum::gpu {
namespace {

std::vector<Engine> engines(const Problem& problem) {
  const DType type = problem.tensors[slot_a].dtype;
  if (problem.device->arch < 80 || !problem.sums()) return {Engine::scalar};
  if (is_half(type)) return {Engine::half, Engine::scalar};
  if (type == DType::float32 && problem.precision == Precision::tf32) return {Engine::tf32, Engine::scalar};
  if ((is_floating(type) || is_complex(type)) && has_fast_float64(*problem.device))
    return {Engine::float64, Engine::scalar};
  return {Engine::scalar};
}

/// Copies inputs that are small beside the rest into the order in which the kernel wants them. Their own
/// layouts then no longer compete with the large tensors' for the box's sides.
std::vector<Problem> repack_small_inputs(Problem& problem) {
  std::vector<Problem> copies;
  const double total = problem.total_bytes();
  for (const int slot : {slot_a, slot_b}) {
    if (problem.bytes(slot) * 16 > total ||
        problem.bytes(slot) > static_cast<double>(problem.workspace_left()))
      continue;
    Order wanted;
    for (const Group group : {own_group(slot), Group::depth, Group::batch}) {
      const Order modes =
          group_order(problem, group, group == Group::depth ? slot_a + slot_b - slot : slot_out);
      std::ranges::copy_if(modes, std::back_inserter(wanted),
                           [&](int mode) { return problem.loops[mode].stride[slot] != 0; });
    }
    if (wanted == problem.order(slot)) continue;
    copies.push_back(repack_input(problem, slot, Arrangement(problem).append(problem, wanted)));
  }
  merge_loops(problem);
  return copies;
}

struct Found {
  /// What the search saw. Choosing by it keeps one kernel over a range of sizes.
  double rounded_cycles;
  Candidate candidate;
};

struct Start {
  int sum_registers;
  int rows;
  int columns;
};

void search(const Problem& problem, Engine engine, const std::vector<Problem>& copies, bool thorough,
            std::vector<Found>& found) {
  // Each copy is also one more kernel to compile, so it must gain more than it costs to run.
  double copy_cycles = launch_cycles * static_cast<double>(copies.size());
  for (const Problem& copy : copies) copy_cycles += side_pass_cycles(copy.total_bytes(), *problem.device);
  const int words = engine == Engine::float64 ? (is_complex(problem.sum_type()) ? 4 : 2)
                                              : item_size(problem.sum_type()) / 4;
  const int depth = std::max(64 / item_size(problem.tensors[slot_a].dtype), 8);
  const auto sides = candidate_sides(problem, 256, depth_unit(engine));
  const Problem rounded = with_rounded_extents(problem);
  std::vector<Start> starts = {{64, 128, 128 / words}, {64, 64, 128 / words}, {32, 64, 64 / words}};
  if (engine == Engine::float64) starts.push_back({128, 128, 128 / words});
  if (thorough)
    starts.insert(starts.end(), {{64, 64, 64 / words}, {16, 64, 32 / words}, {96, 128, 128 / words}});
  std::set<std::tuple<Box, int, int>> seen;
  for (const Start& start : starts) {
    DirectModel model(problem, engine, start.sum_registers);
    DirectShape shape;
    Box box = model.start(start.rows, start.columns, depth);
    const double rounded_cycles =
        refine_box(box, sides, [&](const Box& trial) { return model.evaluate(trial, rounded, shape); });
    const double cycles = model.evaluate(box, problem, shape);
    if (cycles == impossible ||
        !seen.emplace(box, shape.tiling.row_repeats, shape.tiling.column_repeats).second)
      continue;
    shape.box = box;
    found.push_back({rounded_cycles + copy_cycles, {cycles + copy_cycles, [=](Schedule& schedule) {
                                                      for (const Problem& copy : copies)
                                                        schedule_side_pass(copy, schedule);
                                                      schedule_direct(problem, engine, shape, schedule);
                                                    }}});
  }
}

void search_engines(const Problem& problem, const std::vector<Problem>& copies, bool thorough,
                    std::vector<Found>& found) {
  const Problem swapped = swap_inputs(problem);
  const Order out = problem.order(slot_out);
  const bool columns_lead = !out.empty() && group_of(problem.loops[out.front()]) == Group::column;
  for (const Engine engine : engines(problem)) {
    // A thread's sums are adjacent along rows in the scalar engine, which suits an output that is too.
    if (engine != Engine::scalar || !columns_lead) search(problem, engine, copies, thorough, found);
    if (engine != Engine::scalar || columns_lead) search(swapped, engine, copies, thorough, found);
  }
}

}  // namespace

void propose_direct(const Problem& problem, bool thorough, Candidates& candidates) {
  if (!problem.has(slot_b) || !factors_fit_inputs(problem) || problem.order(slot_out).empty()) return;
  std::vector<Found> found;
  search_engines(problem, {}, thorough, found);
  if (memory_cycles(problem.total_bytes(), *problem.device) > 6 * launch_cycles) {
    Problem repacked = problem;
    const std::vector<Problem> copies = repack_small_inputs(repacked);
    if (!copies.empty()) search_engines(repacked, copies, thorough, found);
  }
  std::ranges::stable_sort(found, {}, &Found::rounded_cycles);
  for (Found& way : found) {
    candidates.push_back(std::move(way.candidate));
    if (!thorough) break;
  }
}

}  // namespace tolva::detail::einsum::gpu
