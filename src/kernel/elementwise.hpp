#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kernel/loop.hpp"

namespace tolva::detail::kernel {

struct ElementwiseState {
  Function function;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  /// Whether it is a derivative, whose outputs may be summed down to a smaller shape.
  bool may_sum = false;
  std::uint64_t serial = 0;
};

/// A loop with a port for each input, Role::scalar or Role::stream, and then for each output, Role::store or,
/// where it is summed, Role::last.
Loop elementwise_loop(const Function& function, const std::vector<Role>& roles);

void run_elementwise(const ElementwiseState& kernel, std::span<const Argument> inputs,
                     std::span<const TensorView> outputs, const Context& context, std::optional<DType> dtype);

/// The source, from x to y, of the epilogue that Epilogue::named() gives.
TOLVA_API std::string_view epilogue_source(std::string_view name);

}  // namespace tolva::detail::kernel
