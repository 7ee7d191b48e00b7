// The checks of a scan's call.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kernel/plan.hpp"
#include "kernel/rows.hpp"
#include "kernel/scan_loops.hpp"

namespace tolva::detail::kernel {

/// Null stands for a tensor that is left out.
using TensorPointers = std::vector<const TensorView*>;

/// Checks a call piece by piece, and connects the pieces in the order of the loop's ports.
class ScanCall {
 public:
  /// `arguments` are the inputs, the params and the initial states.
  ScanCall(const ScanState& scan, Bindings arguments, std::optional<DType> dtype, bool needs_data);

  /// The type and the shape of an output.
  DType dtype() const { return dtype_; }
  Dims shape() const { return with_mode(time_mode(), call_.steps); }
  /// Which mode of an output is time.
  int time_mode() const { return from_front(names_.axis, static_cast<int>(call_.shape.size()) + 1); }
  std::int64_t steps() const { return call_.steps; }
  const Dims& step_shape() const { return call_.shape; }
  Dims checkpoint_shape() const;
  /// The shape of an output or a final state without time, and with it. A reduction may leave it narrow.
  Dims result_step(std::size_t result) const;
  Dims result_shape(std::size_t result) const;

  /// `results` are the outputs and then the final states.
  ProgramCall forward(std::span<const TensorView> checkpoints, const TensorPointers& results) &&;
  /// `given` has the gradients of those results, and `wanted` those of the arguments.
  ProgramCall backward(std::span<const TensorView> checkpoints, const TensorPointers& given,
                       const TensorPointers& wanted) &&;

  /// The checks of backward() on what it reads.
  void add_backward_sources(std::span<const TensorView> checkpoints, const TensorPointers& given);

 private:
  Dims with_mode(int mode, std::int64_t extent) const;
  void find_rows();
  void add_input(const std::string& name, const Binding& input, bool is_typed);
  void add_checkpoints(std::span<const TensorView> checkpoints, bool backward);
  void add_results(const TensorPointers& results, bool backward);
  void check(const std::string& name, const TensorView& tensor, const Dims& shape, bool written);
  ProgramCall finish(bool backward);

  const ScanState& scan_;
  const ScanSignature& names_;
  CallChecker checker_;
  ScanUse use_;
  LoopCall call_;
  std::optional<Rows> rows_;
  std::vector<Width> widths_;  ///< Of each binding.
  DType dtype_ = DType::float32;
};

}  // namespace tolva::detail::kernel
