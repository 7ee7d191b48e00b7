#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "kernel/plan.hpp"
#include "kernel/rows.hpp"

namespace tolva::detail::kernel {

inline constexpr std::string_view elementwise_name = "elementwise";

struct ElementwiseState {
  Function function;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  /// Whether it is a derivative, whose outputs may be summed down to a smaller shape.
  bool may_sum = false;
  /// The inputs whose types decide that of the arithmetic. A derivative has further ones behind them.
  std::size_t typed_inputs = 0;
  std::uint64_t serial = 0;
  /// With reductions, each input that is a tangent or a gradient, and the node that it must be no wider than.
  std::vector<std::pair<std::size_t, Id>> seeds{};
};

ElementwiseState define_elementwise(std::string_view source, std::vector<std::string> inputs,
                                    std::vector<std::string> outputs);

/// See Elementwise::backward() and Elementwise::tangent().
ElementwiseState backward_of(const ElementwiseState& kernel, const std::vector<bool>& wanted,
                             const std::vector<bool>& given);
ElementwiseState tangent_of(const ElementwiseState& kernel, const std::vector<bool>& given);

CallChecker check_inputs(const ElementwiseState& kernel, const Bindings& inputs, bool needs_data);

/// Nothing for a kernel without reductions. The inputs must broadcast to `shape`.
std::optional<Rows> find_rows(const ElementwiseState& kernel, const Bindings& inputs, const Dims& shape);

/// Refuses a kernel with reductions, since a product does not finish a row in one place.
void check_fusable(std::string_view operation, const ElementwiseState& kernel);

/// Checks a call, and finds its program.
ProgramCall describe_call(const ElementwiseState& kernel, Bindings inputs,
                          std::span<const TensorView> outputs, std::optional<DType> dtype);

/// A loop with a port for each input, Role::scalar or Role::stream, and then for each output, Role::store or,
/// where it is summed, Role::last.
Loop elementwise_loop(const Function& function, const std::vector<Role>& roles);

/// The source, from x to y, of the epilogue that Epilogue::named() gives.
TOLVA_API std::string_view epilogue_source(std::string_view name);

}  // namespace tolva::detail::kernel
