#include "kernel/scan_operation.hpp"

#include <algorithm>

#include "kernel/lengths.hpp"
#include "op/graph.hpp"

namespace tolva::detail::kernel {
namespace {

ScanState scan_of(const Fields& fields) {
  ScanState scan =
      define_scan(fields.get<std::string>("source"),
                  {fields.get<Names>("inputs"), fields.get("params", Names()), fields.get("state", Names()),
                   fields.get("outputs", Names()), fields.get("reverse", false), fields.get("axis", 0)});
  return fields.get("lengths", false) ? with_lengths(std::move(scan)) : scan;
}

/// Where an axis lies once a mapped one is in front.
int behind_mapped(int axis) { return axis < 0 ? axis : axis + 1; }

}  // namespace

ScanOperation::ScanOperation(const Fields& fields)
    : fields_(fields),
      scan_(scan_of(fields)),
      dtype_(fields.get<std::optional<DType>>("dtype")),
      has_final_(fields.get("final_state", true)),
      has_checkpoints_(fields.get("checkpoints", false)) {
  if (visible_count() == 0) fail<ValueError>(scan_name, ": a scan without its final state needs an output");
}

ScanOperation::ScanOperation(const Fields& fields, const ScanOperation& original, const Flags& given)
    : fields_(fields),
      scan_(tangent_of(original.scan_, given)),
      dtype_(original.dtype_),
      has_final_(original.has_final_),
      has_checkpoints_(fields.get("checkpoints", false)) {}

ScanCall ScanOperation::check(Views arguments, bool needs_data) const {
  return {scan_, {arguments.begin(), arguments.end()}, dtype_, needs_data};
}

Launcher ScanOperation::launcher(const ProgramCall& pass, Views operands, Views results) const {
  Launcher made = launcher_for(pass, operands, results);
  if (const auto place = scan_.length_place()) {
    made.launch = [launch = std::move(made.launch), lengths = *place, steps = pass.call.steps](
                      Views sources, Views targets, const Context& context) {
      check_length_values(sources[lengths], steps);
      launch(sources, targets, context);
    };
  }
  return made;
}

TensorPointers ScanOperation::result_pointers(Flags present, Views views) const {
  present.resize(scan_.step.results.size());
  TensorPointers pointers;
  auto next = views.begin();
  for (const bool flag : present) pointers.push_back(flag ? &*next++ : nullptr);
  return pointers;
}

Specs ScanOperation::results(const Specs& operands) const {
  const std::vector<TensorView> views = views_without_data(operands);
  const ScanCall checked = check(views, false);
  const Dims shape = checked.shape();
  const Spec output{
      checked.dtype(), shape, {}, leading_order(std::span(operands).first(input_count()), shape)};
  Spec state{accumulator_type(output.dtype), checked.step_shape()};
  Spec checkpoints{
      state.dtype, checked.checkpoint_shape(), {}, std::vector<int>(output.order.empty() ? 0 : 1)};
  for (const int axis : output.order) {
    if (axis == checked.time_mode()) continue;
    state.order.push_back(axis < checked.time_mode() ? axis : axis - 1);
    checkpoints.order.push_back(state.order.back() + 1);
  }
  Specs specs(output_count(), output);
  specs.resize(visible_count(), state);
  for (std::size_t index = 0; index < specs.size(); ++index) specs[index].shape = checked.result_shape(index);
  specs.resize(visible_count() + checkpoint_count(), checkpoints);
  return specs;
}

Launcher ScanOperation::compile(Views operands, Views results) const {
  const TensorPointers visible = result_pointers(Flags(visible_count(), true), results);
  return launcher(check(operands, true).forward(results.last(checkpoint_count()), visible), operands,
                  results);
}

bool ScanOperation::lacks_checkpoints(const Values& arguments) const {
  const auto is_long = [&](const Value& input) {
    return input.extent(scan_.signature.axis) > checkpoint_interval;
  };
  return state_count() > 0 && std::ranges::any_of(std::span(arguments).first(input_count()), is_long);
}

Op ScanOperation::with_checkpoints() const {
  return {self().name(), Fields(fields_).set("checkpoints", true)};
}

std::optional<Values> ScanOperation::expand(const Values& operands, const Flags& followed) const {
  if (has_checkpoints_ || !op::any(followed) || !lacks_checkpoints(operands)) return {};
  Values made = call(with_checkpoints(), operands);
  made.resize(visible_count());
  return made;
}

Values ScanOperation::pull(const Values& arguments, Values checkpoints, const Values& gradients,
                           const Flags& wanted) const {
  if (!op::any(present(gradients)) || !op::any(wanted)) return Values(arguments.size());
  Op forward = self();
  if (checkpoints.empty() && (has_checkpoints_ || lacks_checkpoints(arguments))) {
    forward = with_checkpoints();
    checkpoints = call(forward, arguments);
    checkpoints.erase(checkpoints.begin(), checkpoints.end() - std::ssize(scan_.signature.state));
  }
  Values operands = arguments;
  operands.insert(operands.end(), checkpoints.begin(), checkpoints.end());
  for (const Value& gradient : without_gaps(gradients)) operands.push_back(gradient);
  const Op backward("scan_vjp", {{"of", forward}, {"wanted", wanted}, {"given", present(gradients)}});
  return spread_over(wanted, call(backward, operands));
}

Values ScanOperation::vjp(const Primal& primal, const Values& gradients, const Flags& wanted) const {
  const auto visible = static_cast<std::ptrdiff_t>(visible_count());
  return pull(primal.operands, {primal.results.begin() + visible, primal.results.end()},
              {gradients.begin(), gradients.begin() + visible}, wanted);
}

TangentCall ScanOperation::with_tangents(const Values& arguments, const Values& tangents) const {
  TangentCall made{Op("scan_jvp", {{"of", self()}, {"given", present(tangents)}})};
  const std::size_t first_state = argument_count() - state_count();
  std::size_t begin = 0;
  for (const std::size_t end : {input_count(), first_state, argument_count()}) {
    for (std::size_t index = begin; index < end; ++index) {
      made.primal_places.push_back(static_cast<int>(made.arguments.size()));
      made.arguments.push_back(arguments[index]);
    }
    for (; begin < end; ++begin) {
      if (tangents[begin] || begin >= first_state)
        made.arguments.push_back(tangents[begin] ? tangents[begin] : number(arguments[0], 0));
    }
  }
  // The flags, if it has them.
  for (std::size_t state = first_state; made.arguments.size() < scan_in(made.op).argument_count(); ++state)
    made.arguments.push_back(number(arguments[0], tangents[state] ? 1 : 0));
  for (std::size_t index = 0; index < visible_count(); ++index)
    made.result_places.push_back(static_cast<int>(index < output_count() ? index : index + state_count()));
  return made;
}

Values ScanOperation::jvp(const Primal& primal, const Values& tangents) const {
  const TangentCall tangent = with_tangents(primal.operands, tangents);
  Values made = op::pick(call(tangent.op, tangent.arguments), tangent.result_places);
  made.resize(primal.results.size());
  return made;
}

TimeAxes ScanOperation::time_axes() const {
  TimeAxes axes(input_count(), scan_.signature.axis);
  axes.resize(argument_count());
  axes.resize(argument_count() + output_count(), scan_.signature.axis);
  axes.resize(argument_count() + visible_count());
  axes.resize(axes.size() + checkpoint_count(), 0);
  return axes;
}

Values ScanOperation::mapped_within_steps(Values values, const TimeAxes& times, const Flags& mapped,
                                          Flags needed) const {
  const Value leader = values[op::places_of(mapped).front()];
  // Lengths line up with the first axis of a step, and add none to it.
  const std::optional<std::size_t> lengths = scan_.length_place();
  if (lengths) {
    needed[*lengths] = true;
    if (mapped[*lengths]) needed[0] = true;
  }
  const auto step_rank = [&](std::size_t index) {
    return values[index].rank() - (mapped[index] ? 1 : 0) - (times[index] ? 1 : 0);
  };
  int rank = 0;
  for (std::size_t index = 0; index < values.size(); ++index) rank = std::max(rank, step_rank(index));
  if (scan_.step.reduces()) check_reducible(scan_name, rank);
  for (std::size_t index = 0; index < values.size(); ++index) {
    if (!mapped[index] && !needed[index]) continue;
    const int added = index == lengths ? 0 : rank - step_rank(index);
    const Value batched = op::with_mapped_axis(values[index], mapped[index], leader);
    const std::optional<int> time = times[index];
    values[index] = time
                        ? move_axis(add_axes(move_axis(batched, behind_mapped(*time), 0), 2, added), 0, *time)
                        : add_axes(batched, 1, added);
  }
  return values;
}

std::optional<Values> ScanOperation::batch(const Values& operands, const Flags& mapped) const {
  const TimeAxes times = time_axes();
  Values made = call(self(), mapped_within_steps(operands, times, mapped, mapped));
  for (std::size_t index = 0; index < made.size(); ++index)
    made[index] = mapped_in_front(made[index], times[operands.size() + index], 0);
  return made;
}

Modes ScanOperation::modes(const Specs& operands) const {
  const std::vector<TensorView> views = views_without_data(operands);
  const ScanCall checked = check(views, false);
  const auto time_mode = [&](std::size_t input) {
    return from_front(scan_.signature.axis, operands[input].rank());
  };
  const std::optional<std::size_t> lengths = scan_.length_place();
  Specs steps = operands;
  for (std::size_t index = 0; index < input_count(); ++index)
    steps[index].shape.erase(steps[index].shape.begin() + time_mode(index));
  if (lengths) steps[*lengths].shape.clear();
  Modes modes;
  const Modes::Term step = add_broadcast_terms(modes, steps);
  if (lengths) {
    const Dims& shape = operands[*lengths].shape;
    for (std::size_t axis = 0; axis < shape.size(); ++axis)
      modes.operands[*lengths].push_back(shape[axis] == checked.step_shape()[axis] ? step[axis]
                                                                                   : modes.add({}));
  }
  const auto with_label = [](Modes::Term term, int axis, int label) {
    term.insert(term.begin() + axis, label);
    return term;
  };
  const int time = modes.add({});
  for (std::size_t index = 0; index < input_count(); ++index) {
    const bool is_full = operands[index].shape[time_mode(index)] == checked.steps();
    modes.operands[index] =
        with_label(modes.operands[index], time_mode(index), is_full ? time : modes.add({}));
  }
  if (scan_.step.reduces()) modes.labels[step.back()].kind = Modes::Kind::whole;
  const auto step_with = [&](std::int64_t last_extent) {
    Modes::Term term = step;
    if (last_extent != checked.step_shape().back()) term.back() = add_unit_label(modes);
    return term;
  };
  for (std::size_t index = 0; index < visible_count(); ++index) {
    const Modes::Term term = scan_.step.reduces() ? step_with(checked.result_step(index).back()) : step;
    modes.results.push_back(index < output_count() ? with_label(term, checked.time_mode(), time) : term);
  }
  if (checkpoint_count() > 0) {
    const int kept = modes.add({Modes::Kind::boundaries, time, 0, checkpoint_interval});
    const Modes::Term term = scan_.step.reduces() ? step_with(checked.checkpoint_shape().back()) : step;
    modes.results.resize(visible_count() + checkpoint_count(), with_label(term, 0, kept));
  }
  return modes;
}

const ScanOperation& scan_in(const Op& op) {
  return operation_in<ScanOperation>(op, scan_name, "`of` must be a scan");
}

Value mapped_in_front(const Value& value, std::optional<int> time, int added) {
  if (!time) return drop_axes(value, 1, added);
  return move_axis(drop_axes(move_axis(value, *time, 0), 2, added), 0, behind_mapped(*time));
}

namespace {

class ScanTangent final : public ScanOperation {
 public:
  explicit ScanTangent(const Fields& fields)
      : ScanOperation(fields, scan_in(fields.get<Op>("of")), fields.get<Flags>("given")) {}
};

const Registration<ScanOperation> scan_registration(scan_name);
const Registration<ScanTangent> scan_jvp_registration("scan_jvp");

}  // namespace
}  // namespace tolva::detail::kernel
