// The C++ class of a scan.
#include <algorithm>

#include "kernel/launch.hpp"
#include "kernel/lengths.hpp"
#include "kernel/scan_call.hpp"

namespace tolva {
namespace detail::kernel {
namespace {

ScanCall check_arguments(const ScanState& scan, const ScanArguments& arguments, bool needs_data) {
  const ScanSignature& names = scan.signature;
  check_count(scan_name, "inputs", names.inputs.size(), arguments.inputs.size());
  check_count(scan_name, "params", scan.length_param.value_or(names.params.size()), arguments.params.size());
  if (!arguments.state.empty()) check_count(scan_name, "states", names.state.size(), arguments.state.size());
  Bindings all(arguments.inputs.begin(), arguments.inputs.end());
  all.insert(all.end(), arguments.params.begin(), arguments.params.end());
  if (arguments.lengths) all.emplace_back(*arguments.lengths);
  all.insert(all.end(), arguments.state.begin(), arguments.state.end());
  all.resize(scan.step.arguments.size(), Argument());
  ScanCall call(scan, std::move(all), arguments.dtype, needs_data);
  if (needs_data && arguments.lengths) check_length_values(*arguments.lengths, call.steps());
  return call;
}

void add_pointers(TensorPointers& pointers, std::string_view what, std::size_t count,
                  const OptionalTensors& tensors) {
  if (tensors.empty()) return pointers.resize(pointers.size() + count);
  check_count(scan_name, what, count, tensors.size());
  for (const std::optional<TensorView>& tensor : tensors) pointers.push_back(tensor ? &*tensor : nullptr);
}

TensorPointers pointers_to(const ScanSignature& names, const ScanResults& results) {
  TensorPointers pointers;
  add_pointers(pointers, "outputs", names.outputs.size(), results.outputs);
  add_pointers(pointers, "final states", names.state.size(), results.state);
  return pointers;
}

/// For Scan::source(), whose inputs are all wide. The strides of a wide sample serve a narrow result too.
void fit_sample_to_rows(const ScanState& scan, const ScanUse& use, Loop& loop, LoopCall& call) {
  const std::vector<bool> wide(scan.signature.inputs.size(), true);
  const Rows rows(scan_name, scan.step, call.shape, wide, scan.signature.state.size());
  std::vector<Width> widths(use.arguments.size() + scan.signature.state.size(), Width::wide);
  for (std::size_t index = 0; index < use.results.size(); ++index) {
    if (use.results[index] != 0)
      widths.push_back(rows.wide[scan.step.as_wide_as[index]] ? Width::wide : Width::narrow);
  }
  widths.resize(loop.ports.size(), Width::wide);
  loop = fit_to_rows(loop, rows, widths);
  fit_to_rows(call, rows, widths, widths.size());
}

}  // namespace
}  // namespace detail::kernel

using namespace detail::kernel;

Scan::Scan(std::string_view source, ScanSignature signature)
    : state_(std::make_shared<const ScanState>(define_scan(source, std::move(signature)))),
      state_with_lengths_(std::make_shared<const ScanState>(with_lengths(*state_))) {}

const ScanState& Scan::state_for(const ScanArguments& arguments) const {
  return arguments.lengths ? *state_with_lengths_ : *state_;
}

const ScanSignature& Scan::signature() const { return state_->signature; }

Dims Scan::shape(const ScanArguments& arguments) const {
  return check_arguments(state_for(arguments), arguments, false).shape();
}

Dims Scan::output_shape(const ScanArguments& arguments, std::size_t output) const {
  check_index(scan_name, "an output", signature().outputs.size(), output);
  return check_arguments(state_for(arguments), arguments, false).result_shape(output);
}

Dims Scan::state_shape(const ScanArguments& arguments, std::size_t state) const {
  check_index(scan_name, "a state", signature().state.size(), state);
  return check_arguments(state_for(arguments), arguments, false)
      .result_shape(signature().outputs.size() + state);
}

Dims Scan::checkpoint_shape(const ScanArguments& arguments) const {
  return check_arguments(state_for(arguments), arguments, false).checkpoint_shape();
}

void Scan::run(const ScanArguments& arguments, const ScanResults& results,
               std::span<const TensorView> checkpoints, const Context& context) const {
  ScanCall call = check_arguments(state_for(arguments), arguments, true);
  detail::kernel::run(std::move(call).forward(checkpoints, pointers_to(signature(), results)), context);
}

void Scan::backward(const ScanArguments& arguments, std::span<const TensorView> checkpoints,
                    const ScanResults& result_gradients, const ScanGradients& gradients,
                    const Context& context) const {
  ScanCall call = check_arguments(state_for(arguments), arguments, true);
  const ScanSignature& names = signature();
  const TensorPointers given = pointers_to(names, result_gradients);
  TensorPointers wanted;
  add_pointers(wanted, "input gradients", names.inputs.size(), gradients.inputs);
  add_pointers(wanted, "param gradients", names.params.size(), gradients.params);
  if (arguments.lengths) wanted.push_back(nullptr);
  add_pointers(wanted, "state gradients", names.state.size(), gradients.state);
  detail::kernel::run(std::move(call).backward(checkpoints, given, wanted), context);
}

std::string Scan::source(std::string_view target, DType dtype) const {
  const bool in_double = CallChecker(scan_name, false).result_type(dtype) == DType::float64;
  const ScanSignature& names = state_->signature;
  const TensorView sequence = sample_tensor(dtype, {4 * checkpoint_interval, 1 << 14, sample_row});
  const TensorView checkpoints = sample_tensor(detail::accumulator_type(dtype), {3, 1 << 14, sample_row});
  const TensorView state = sample_tensor(checkpoints.dtype, {1 << 14, sample_row});

  // Params and initial states are numbers, and the gradient goes from the outputs to the inputs.
  ScanUse use{std::vector(names.inputs.size(), Role::stream), true};
  use.arguments.resize(state_->step.arguments.size(), Role::scalar);
  use.results.resize(state_->step.results.size(), 1);
  const auto print = [&](Loop loop) {
    LoopCall call{.operation = scan_name,
                  .timed = true,
                  .steps = sequence.shape[0],
                  .shape = state.shape,
                  .in_double = in_double};
    for (const Port& port : loop.ports) {
      const TensorView* tensor = is_per_step(port.role) ? &sequence
                                 : has_time(port.role)  ? &checkpoints
                                                        : &state;
      call.bindings.push_back(port.role == Role::scalar ? Binding(Argument()) : Binding(*tensor));
    }
    if (state_->step.reduces()) fit_sample_to_rows(*state_, use, loop, call);
    return print_program(Program(loop), call, target);
  };
  const std::string forward = print(forward_loop(*state_, use));
  if (!names.outputs.empty()) std::ranges::fill(std::span(use.results).subspan(names.outputs.size()), 0);
  for (const Role role : use.arguments) use.wanted.push_back(role == Role::stream ? 1 : 0);
  return "// The forward pass\n" + forward + "\n// The backward pass\n" + print(backward_loop(*state_, use));
}

}  // namespace tolva
