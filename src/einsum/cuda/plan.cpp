// Chooses among the GPU kernels by their estimated cost.
#include <algorithm>
#include <utility>

#include "core/message.hpp"
#include "cuda/blas.hpp"
#include "einsum/cuda/box_kernel.hpp"
#include "einsum/cuda/groups.hpp"
#include "einsum/step.hpp"

namespace tolva::detail::einsum {
namespace gpu {
namespace {

class ScheduledStep final : public StepPlan {
 public:
  explicit ScheduledStep(const Candidate& candidate) { candidate.build(schedule_); }

  void run(const StepArguments& arguments) const override {
    for (const auto& pass : schedule_.passes) pass->run(arguments);
  }

  std::size_t workspace_bytes() const override { return schedule_.workspace_bytes; }

  std::string describe() const override {
    std::string text;
    for (const auto& pass : schedule_.passes) text += (text.empty() ? "" : "; then ") + pass->describe();
    return text;
  }

 private:
  Schedule schedule_;
};

double cheapest(const Candidates& candidates) {
  double cycles = impossible;
  for (const Candidate& candidate : candidates) cycles = std::min(cycles, candidate.cycles);
  return cycles;
}

/// The possible ways to run a problem, the cheapest first.
Candidates rank_candidates(const Problem& problem, bool thorough) {
  Candidates candidates;
  propose_stream(problem, thorough, candidates);
  // The searches take milliseconds, so they are left out where they could gain next to nothing.
  const double floor = launch_cycles + memory_cycles(problem.total_bytes(), *problem.device);
  if (thorough || cheapest(candidates) > floor + launch_cycles) {
    propose_permute(problem, thorough, candidates);
    propose_direct(problem, thorough, candidates);
    Candidates products;
    propose_blas(problem, products);
    // Asking whether cuBLAS is there loads it, which takes long.
    if (cheapest(products) < cheapest(candidates) * (thorough ? 3 : 1) && cuda::blas_available()) {
      std::ranges::stable_sort(products, {}, &Candidate::cycles);
      candidates.insert(candidates.end(), products.begin(),
                        products.begin() + std::min<std::ptrdiff_t>(std::ssize(products), 3));
    }
  }
  std::erase_if(candidates, [](const Candidate& candidate) { return candidate.cycles == impossible; });
  if (candidates.empty()) {
    fail<ValueError>("einsum: a step of ", problem.points(),
                     " terms is more than a GPU can be given at once");
  }
  std::ranges::stable_sort(candidates, {}, &Candidate::cycles);
  return candidates;
}

}  // namespace

void schedule_side_pass(const Problem& problem, Schedule& schedule) {
  rank_candidates(problem, false).front().build(schedule);
}

double side_pass_cycles(double bytes, const cuda::DeviceInfo& device) {
  return launch_cycles + 1.08 * memory_cycles(bytes, device);
}

}  // namespace gpu

std::vector<StepPlanPtr> plan_cuda_step(const Step& step, const cuda::DeviceInfo& device, int count) {
  const gpu::Problem problem = gpu::make_problem(step, device);
  const bool fused = !step.extras.empty() || step.epilogue;
  if (!gpu::fits_arguments(problem)) {
    if (fused) return {};
    fail<ValueError>("einsum: a step over ", problem.mode_count(),
                     " modes is more than a GPU can be given at once");
  }
  const gpu::Candidates candidates = gpu::rank_candidates(problem, count > 1);
  // A factor that fits neither input leaves only the streaming kernel, which pays only if memory bounds it.
  const double streaming = 3 * gpu::launch_cycles + 2 * gpu::memory_cycles(problem.total_bytes(), device);
  if (problem.has(gpu::slot_b) && !gpu::factors_fit_inputs(problem) && candidates.front().cycles > streaming)
    return {};
  std::vector<StepPlanPtr> plans;
  for (const gpu::Candidate& candidate : candidates) {
    if (std::ssize(plans) < count) plans.push_back(std::make_shared<gpu::ScheduledStep>(candidate));
  }
  return plans;
}

}  // namespace tolva::detail::einsum
