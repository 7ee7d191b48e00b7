#include "kernel/lengths.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "core/layout.hpp"
#include "core/message.hpp"
#include "core/numeric.hpp"
#include "kernel/call.hpp"
#include "kernel/pass.hpp"

namespace tolva::detail::kernel {
namespace {

/// Steps and lengths are compared in the compute type. Below this, float32 tells each from the next.
constexpr std::int64_t countable_in_float = std::int64_t{1} << std::numeric_limits<float>::digits;

template <class T>
void check_each_length(const TensorView& lengths, const T* first, int mode, std::int64_t steps) {
  if (mode < lengths.rank()) {
    for (std::int64_t index = 0; index < lengths.shape[mode]; ++index)
      check_each_length(lengths, first + index * lengths.strides[mode], mode + 1, steps);
  } else if (std::cmp_less(*first, 0) || std::cmp_greater(*first, steps)) {
    fail<ValueError>(scan_name, ": a length must be from 0 to the number of steps, ", steps, ", but one is ",
                     std::to_string(*first));
  }
}

}  // namespace

ScanState with_lengths(ScanState scan) {
  auto& [graph, arguments, results, clock, as_wide_as] = scan.step;
  ScanSignature& names = scan.signature;
  if (clock == no_node) clock = graph.argument();
  const Id length = graph.argument();
  const Id is_within = graph.make(Opcode::less, clock, length);
  auto state = arguments.end() - std::ssize(names.state);
  for (std::size_t index = 0; index < results.size(); ++index) {
    const Id otherwise = index < names.outputs.size() ? graph.constant(0) : *state++;
    results[index] = graph.make(Opcode::select, is_within, results[index], otherwise);
  }
  arguments.insert(arguments.end() - std::ssize(names.state), length);
  scan.length_param = names.params.size();
  names.params.emplace_back("lengths");
  scan.serial = next_serial();
  return scan;
}

void check_lengths(const TensorView& lengths, std::int64_t steps, const Dims& step_shape, bool in_double) {
  if (lengths.is_number) fail<TypeError>(scan_name, ": lengths must be an array but is a number");
  if (!is_integer(lengths.dtype))
    fail<TypeError>(scan_name, ": lengths must be integers but have type ", lengths.dtype);
  const std::size_t shared = std::min(lengths.shape.size(), step_shape.size());
  if (!broadcasts_to(lengths.shape, std::span(step_shape).first(shared))) {
    fail<ValueError>(scan_name, ": lengths must broadcast to the leading axes of a step, which has shape ",
                     format_dims(step_shape), ", but have shape ", format_dims(lengths.shape));
  }
  if (!in_double && steps >= countable_in_float) {
    fail<ValueError>(scan_name, ": with lengths, a scan that is not in float64 must have fewer than ",
                     countable_in_float, " steps but has ", steps);
  }
}

void check_length_values(const TensorView& lengths, std::int64_t steps) {
  if (lengths.device.is_gpu() || is_empty(lengths)) return;
  visit_dtype(lengths.dtype, [&]<class T>() {
    if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool>)
      check_each_length(lengths, static_cast<const T*>(lengths.data), 0, steps);
  });
}

void mark_bad_lengths(Loop& loop, Id length) {
  Graph& graph = loop.graph;
  const Id steps = graph.argument();
  const Id not_negative = graph.make(Opcode::less_equal, graph.constant(0), length);
  const Id fits = graph.make(Opcode::both, not_negative, graph.make(Opcode::less_equal, length, steps));
  const Id nan = graph.constant(std::numeric_limits<double>::quiet_NaN());
  const auto mark = [&](Id& value) { value = graph.make(Opcode::select, fits, value, nan); };
  for (Port& port : loop.ports) {
    if (port.role == Role::store) mark(port.node);
    if (port.role != Role::last) continue;
    if (const auto total = std::ranges::find(loop.totals, port.node, &Carry::node);
        total != loop.totals.end()) {
      mark(total->initial);
    } else {
      Carry& carry = *std::ranges::find(loop.carries, port.node, &Carry::node);
      mark(carry.initial);
      mark(carry.next);
    }
  }
  loop.ports.push_back({Role::scalar, steps});
}

}  // namespace tolva::detail::kernel
