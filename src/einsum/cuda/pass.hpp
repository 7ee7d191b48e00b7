// A GPU step is a list of passes. Each way of running it first names its cost, and is built only if chosen.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "einsum/cuda/problem.hpp"

namespace tolva::detail::einsum::gpu {

/// One launch, or one call of cuBLAS.
class Pass {
 public:
  virtual ~Pass() = default;
  virtual void run(const StepArguments& arguments) const = 0;
  virtual std::string describe() const = 0;
};

struct Schedule {
  std::vector<std::shared_ptr<const Pass>> passes;
  std::size_t workspace_bytes = 0;

  void add(std::shared_ptr<const Pass> pass, std::size_t workspace_end) {
    passes.push_back(std::move(pass));
    workspace_bytes = std::max(workspace_bytes, workspace_end);
  }
};

struct Candidate {
  double cycles;
  std::function<void(Schedule&)> build;
};

using Candidates = std::vector<Candidate>;

// Each kernel adds the ways in which it could run the problem, if any. `thorough` asks for more than the
// likely winners.

void propose_stream(const Problem& problem, bool thorough, Candidates& candidates);
void propose_permute(const Problem& problem, bool thorough, Candidates& candidates);
void propose_direct(const Problem& problem, bool thorough, Candidates& candidates);
void propose_blas(const Problem& problem, Candidates& candidates);

/// Adds the cheapest way to run a problem that came from repack_input() or defer_output().
void schedule_side_pass(const Problem& problem, Schedule& schedule);

/// About what such a pass costs, if it moves this many bytes in all.
double side_pass_cycles(double bytes, const cuda::DeviceInfo& device);

}  // namespace tolva::detail::einsum::gpu
