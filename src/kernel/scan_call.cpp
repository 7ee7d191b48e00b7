#include "kernel/scan_call.hpp"

#include <algorithm>

#include "core/message.hpp"
#include "kernel/launch.hpp"
#include "kernel/lengths.hpp"
#include "kernel/lexer.hpp"

namespace tolva::detail::kernel {
namespace {

const std::string& argument_name(const ScanSignature& names, std::size_t index) {
  if (index < names.inputs.size()) return names.inputs[index];
  index -= names.inputs.size();
  return index < names.params.size() ? names.params[index] : names.state[index - names.params.size()];
}

}  // namespace

ScanCall::ScanCall(const ScanState& scan, Bindings arguments, std::optional<DType> dtype, bool needs_data)
    : scan_(scan),
      names_(scan.signature),
      checker_(scan_name, needs_data),
      call_{.operation = scan_name,
            .timed = true,
            .time_axis = names_.axis,
            .reverse = names_.reverse,
            .bindings = std::move(arguments)} {
  check_count(scan_name, "inputs, params and states", scan.step.arguments.size(), call_.bindings.size());
  for (std::size_t index = 0; index < call_.bindings.size(); ++index) {
    const Binding& argument = call_.bindings[index];
    if (index < names_.inputs.size()) {
      add_input(names_.inputs[index], argument, index < scan.typed_inputs);
      continue;
    }
    if (!argument.is_number() && index != scan.length_place())
      checker_.add(argument_name(names_, index), *argument.tensor);
    use_.arguments.push_back(argument.is_number() ? Role::scalar : Role::fixed);
  }
  dtype_ = checker_.result_type(dtype);
  call_.in_double = dtype_ == DType::float64;
  call_.shape = checker_.shape();
  call_.device = checker_.device();
  if (const auto place = scan.length_place()) {
    Binding& lengths = call_.bindings[*place];
    check_lengths(*lengths.tensor, call_.steps, call_.shape, call_.in_double);
    checker_.check_source("lengths", *lengths.tensor);
    lengths.leads = true;
  }
  if (scan.step.reduces()) find_rows();
}

void ScanCall::find_rows() {
  std::vector<bool> wide;
  for (std::size_t index = 0; index < call_.bindings.size(); ++index) {
    const Binding& argument = call_.bindings[index];
    Dims step = argument.is_number() ? Dims() : argument.tensor->shape;
    if (index < names_.inputs.size())
      step.erase(step.begin() + from_front(names_.axis, argument.tensor->rank()));
    if (argument.leads) step.resize(call_.shape.size(), 1);
    if (argument.leads && is_wide(step)) {
      fail<ValueError>(scan_name, ": lengths must be the same along the axis that is reduced but have shape ",
                       format_dims(argument.tensor->shape), " against a step of ", format_dims(call_.shape));
    }
    wide.push_back(is_wide(step));
    widths_.push_back(wide.back() ? Width::wide : Width::narrow);
  }
  rows_.emplace(scan_name, scan_.step, call_.shape, wide, names_.state.size());
}

Dims ScanCall::checkpoint_shape() const {
  Dims shape = with_mode(0, std::max<std::int64_t>(call_.steps - 1, 0) / checkpoint_interval);
  // Narrow states go on beside empty rows.
  if (rows_ && rows_->kind() == RowKind::empty) shape.back() = 1;
  return shape;
}

Dims ScanCall::result_step(std::size_t result) const {
  return rows_ ? rows_->shape_of(scan_.step.as_wide_as[result], call_.shape) : call_.shape;
}

Dims ScanCall::result_shape(std::size_t result) const {
  Dims shape = result_step(result);
  if (result < names_.outputs.size()) shape.insert(shape.begin() + time_mode(), call_.steps);
  return shape;
}

ProgramCall ScanCall::forward(std::span<const TensorView> checkpoints, const TensorPointers& results) && {
  add_checkpoints(checkpoints, false);
  add_results(results, false);
  return finish(false);
}

ProgramCall ScanCall::backward(std::span<const TensorView> checkpoints, const TensorPointers& given,
                               const TensorPointers& wanted) && {
  add_backward_sources(checkpoints, given);
  for (std::size_t index = 0; index < wanted.size(); ++index) {
    use_.wanted.push_back(wanted[index] != nullptr ? 1 : 0);
    if (wanted[index] == nullptr) continue;
    const Binding& argument = call_.bindings[index];
    checker_.check_target("d_" + argument_name(names_, index), *wanted[index],
                          argument.is_number() ? Dims{} : argument.tensor->shape);
    call_.bindings.emplace_back(*wanted[index]);
    if (rows_) widths_.push_back(widths_[index] == Width::wide ? Width::wide : Width::summed);
  }
  return finish(true);
}

void ScanCall::add_backward_sources(std::span<const TensorView> checkpoints, const TensorPointers& given) {
  add_checkpoints(checkpoints, true);
  add_results(given, true);
}

Dims ScanCall::with_mode(int mode, std::int64_t extent) const {
  Dims shape = call_.shape;
  shape.insert(shape.begin() + mode, extent);
  return shape;
}

void ScanCall::add_input(const std::string& name, const Binding& input, bool is_typed) {
  const int rank = input.is_number() ? 0 : input.tensor->rank();
  const int time = from_front(names_.axis, rank);
  if (time < 0 || time >= rank) {
    fail<ValueError>(scan_name, ": an input needs a time axis at ", names_.axis, " but ", quote(name),
                     " has rank ", rank);
  }
  const TensorView& tensor = *input.tensor;
  checker_.add(name, tensor, time);
  if (is_typed) checker_.promote_with(tensor);
  const std::int64_t steps = tensor.shape[time];
  if (call_.steps == 1) call_.steps = steps;
  if (steps != call_.steps && steps != 1) {
    fail<ValueError>(scan_name, ": inputs must have equally many steps but ", quote(name), " has ", steps,
                     " and those before it ", call_.steps);
  }
  use_.arguments.push_back(Role::stream);
}

void ScanCall::add_checkpoints(std::span<const TensorView> checkpoints, bool backward) {
  const Dims shape = checkpoint_shape();
  if (!checkpoints.empty() || (backward && shape[0] > 0))
    check_count(scan_name, "checkpoints", names_.state.size(), checkpoints.size());
  use_.is_long = backward && call_.steps > short_sum;
  use_.is_very_long = backward && call_.steps > short_recurrence;
  use_.checkpoints = !checkpoints.empty() && shape[0] > 0;
  const DType needed = accumulator_type(dtype_);
  for (std::size_t index = 0; index < checkpoints.size(); ++index) {
    const TensorView& tensor = checkpoints[index];
    check("checkpoints of " + names_.state[index], tensor, shape, !backward);
    if (tensor.dtype != needed)
      fail<TypeError>(scan_name, ": checkpoints must have type ", needed, " but have ", tensor.dtype);
    if (!use_.checkpoints) continue;
    call_.bindings.emplace_back(tensor);
    if (rows_) widths_.push_back(is_wide(shape) ? Width::wide : Width::narrow);
  }
}

void ScanCall::add_results(const TensorPointers& results, bool backward) {
  const std::size_t outputs = names_.outputs.size();
  for (std::size_t index = 0; index < results.size(); ++index) {
    use_.results.push_back(results[index] != nullptr ? 1 : 0);
    if (results[index] == nullptr) continue;
    const std::string& name = index < outputs ? names_.outputs[index] : names_.state[index - outputs];
    check(backward ? "d_" + name : name, *results[index], result_shape(index), !backward);
    call_.bindings.emplace_back(*results[index]);
    if (rows_) widths_.push_back(rows_->wide[scan_.step.as_wide_as[index]] ? Width::wide : Width::narrow);
  }
}

void ScanCall::check(const std::string& name, const TensorView& tensor, const Dims& shape, bool written) {
  if (written) return checker_.check_target(name, tensor, shape);
  if (tensor.is_number) fail<TypeError>(scan_name, ": ", quote(name), " must be an array but is a number");
  checker_.check_source(name, tensor);
  if (tensor.shape != shape) {
    fail<ValueError>(scan_name, ": ", quote(name), " must have shape ", format_dims(shape), " but has ",
                     format_dims(tensor.shape));
  }
}

ProgramCall ScanCall::finish(bool backward) {
  const std::optional<std::size_t> marked = call_.device.is_gpu() ? scan_.length_place() : std::nullopt;
  const std::size_t first_written =
      backward ? call_.bindings.size() - std::ranges::count(use_.wanted, 1) : use_.arguments.size();
  if (marked) call_.bindings.emplace_back(Argument(static_cast<double>(call_.steps)));
  CacheKey key;
  key.add(scan_.serial, backward, use_.arguments, use_.checkpoints, use_.results, use_.wanted, use_.is_long,
          use_.is_very_long, marked.has_value());
  if (rows_) {
    widths_.resize(call_.bindings.size(), Width::narrow);
    fit_to_rows(call_, *rows_, widths_, first_written);
    key.add(widths_, rows_->kind());
  }
  const auto make = [&] {
    Loop loop = backward ? backward_loop(scan_, use_) : forward_loop(scan_, use_);
    if (marked) mark_bad_lengths(loop, scan_.step.arguments[*marked]);
    if (rows_) loop = fit_to_rows(loop, *rows_, widths_);
    return loop;
  };
  return {cached_program(key, make), std::move(call_)};
}

}  // namespace tolva::detail::kernel
