// The forward and the backward loop of a scan.
#pragma once

#include <cstdint>
#include <vector>

#include "kernel/loop.hpp"

namespace tolva::detail::kernel {

struct ScanState {
  ScanSignature signature;
  /// From the inputs, params and states to the outputs and new states.
  Function step;
  std::uint64_t serial = 0;
};

/// Which tensors a call has. Ports come in the order of these members, with none for a flag that is not set.
struct ScanUse {
  std::vector<Role> arguments;        ///< For each argument of the step.
  bool checkpoints = false;           ///< A port for each state.
  std::vector<std::uint8_t> results;  ///< For each result: it is stored, or its gradient is given.
  std::vector<std::uint8_t> wanted;   ///< For each argument: its gradient is stored.
};

Loop forward_loop(const ScanState& scan, const ScanUse& use);
Loop backward_loop(const ScanState& scan, const ScanUse& use);

}  // namespace tolva::detail::kernel
