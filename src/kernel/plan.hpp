// From a loop and its tensors to passes over memory. Planning reads no data and needs no GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "kernel/pass.hpp"

namespace tolva::detail::kernel {

/// What a port is connected to. The tensor is null for Role::scalar.
struct Binding {
  const TensorView* tensor = nullptr;
  double scalar = 0;
};

/// A checked call. Each tensor broadcasts to `shape`, and one that is written is summed down from it.
struct Problem {
  std::string_view operation;
  /// Whether the tensors of ports that have time have it as a first mode, ahead of those in `shape`.
  bool timed = false;
  bool reverse = false;
  std::int64_t steps = 1;
  Dims shape;
  bool in_double = false;
  Device device;
  std::vector<Binding> bindings;
};

/// The way to a target that the loop cannot write itself, since it is a sum or overlaps what is read. The
/// loop writes a dense temporary, the stages sum that in a fixed order, and a copy delivers the result.
struct Detour {
  std::size_t port = 0;
  std::vector<SumStage> stages;
  std::vector<std::size_t> offsets;  ///< In the workspace, of the loop's result and then of each stage's.
  Pass delivery;
  bool last_stage_delivers = false;
};

struct Plan {
  Pass pass;
  std::vector<Detour> detours;
  std::size_t workspace_bytes = 0;
};

/// For a problem whose `shape` has elements.
Plan make_plan(const Program& program, const Problem& problem);

}  // namespace tolva::detail::kernel
