#include "kernel/elementwise.hpp"

#include <algorithm>

#include "core/layout.hpp"
#include "core/message.hpp"
#include "kernel/derive.hpp"
#include "kernel/epilogue.hpp"
#include "kernel/launch.hpp"
#include "kernel/lexer.hpp"
#include "kernel/parser.hpp"

namespace tolva {
namespace detail::kernel {
namespace {

std::shared_ptr<const Program> program_for(const ElementwiseState& kernel, const std::vector<Role>& roles) {
  return cached_program(CacheKey().add(kernel.serial, roles),
                        [&] { return elementwise_loop(kernel.function, roles); });
}

/// Adds the outputs to a call of a kernel with reductions. `roles` are those of its inputs.
ProgramCall describe_rows(const ElementwiseState& kernel, const Rows& rows, LoopCall call,
                          std::vector<Role> roles, std::span<const TensorView> outputs) {
  std::vector<Width> widths;
  for (const Binding& input : call.bindings) widths.push_back(is_wide(input) ? Width::wide : Width::narrow);
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    const Dims& shape = outputs[index].shape;
    const bool is_gradient = kernel.function.as_wide_as[index] == no_node;
    widths.push_back(is_wide(shape) ? Width::wide : is_gradient ? Width::summed : Width::narrow);
    Dims unsummed = call.shape;
    if (!is_wide(shape)) unsummed.back() = 1;
    const bool is_whole = element_count(elementwise_name, shape) == element_count(elementwise_name, unsummed);
    roles.push_back(is_whole ? Role::store : Role::last);
    call.bindings.emplace_back(outputs[index]);
  }
  fit_to_rows(call, rows, widths, kernel.inputs.size());
  const auto make = [&] { return fit_to_rows(elementwise_loop(kernel.function, roles), rows, widths); };
  return {cached_program(CacheKey().add(kernel.serial, roles, widths, rows.kind()), make), std::move(call)};
}

/// Starts a derivative: a copy of the kernel with a further input for each of `nodes` that is `given`. With
/// reductions, `as_wide_as` has the width of each node.
ElementwiseState extend(const ElementwiseState& kernel, const std::vector<Id>& nodes,
                        const std::vector<Id>& as_wide_as, const std::vector<std::string>& names,
                        const std::vector<bool>& given, std::vector<Seed>& seeds) {
  check_count(elementwise_name, "flags", nodes.size(), given.size());
  ElementwiseState derived = kernel;
  derived.serial = next_serial();
  for (std::size_t index = 0; index < nodes.size(); ++index) {
    if (!given[index]) continue;
    seeds.push_back({nodes[index], {derived.function.graph.argument()}});
    derived.function.arguments.push_back(seeds.back().gradient.value);
    if (kernel.function.reduces() && as_wide_as[index] != no_node)
      derived.seeds.emplace_back(derived.inputs.size(), as_wide_as[index]);
    derived.inputs.push_back("d_" + names[index]);
  }
  return derived;
}

/// In the C++ class, every input of a derivative has a say in its type.
std::shared_ptr<const ElementwiseState> typed_by_all_inputs(ElementwiseState kernel) {
  kernel.typed_inputs = kernel.inputs.size();
  return std::make_shared<const ElementwiseState>(std::move(kernel));
}

}  // namespace

ElementwiseState define_elementwise(std::string_view source, std::vector<std::string> inputs,
                                    std::vector<std::string> outputs) {
  Function function = parse(elementwise_name, source, {.inputs = inputs, .outputs = outputs}, false);
  const std::size_t count = inputs.size();
  return {std::move(function), std::move(inputs), std::move(outputs), false, count, next_serial()};
}

ElementwiseState backward_of(const ElementwiseState& kernel, const std::vector<bool>& wanted,
                             const std::vector<bool>& given) {
  check_count(elementwise_name, "flags", kernel.inputs.size(), wanted.size());
  std::vector<Seed> seeds;
  ElementwiseState derived =
      extend(kernel, kernel.function.results, kernel.function.as_wide_as, kernel.outputs, given, seeds);
  Function& function = derived.function;
  auto seed = seeds.begin();
  for (std::size_t index = 0; index < given.size(); ++index) {
    if (given[index]) (seed++)->gradient.live = where_result_exists(function.graph, kernel.function, index);
  }
  const std::vector<Gradient> gradients = pull_back(function.graph, seeds, kernel.function.arguments);
  function.results.clear();
  derived.outputs.clear();
  derived.may_sum = true;
  for (std::size_t index = 0; index < wanted.size(); ++index) {
    if (!wanted[index]) continue;
    function.results.push_back(settle(function.graph, gradients[index]));
    derived.outputs.push_back("d_" + kernel.inputs[index]);
  }
  if (function.reduces()) function.as_wide_as.assign(function.results.size(), no_node);
  return derived;
}

ElementwiseState tangent_of(const ElementwiseState& kernel, const std::vector<bool>& given) {
  std::vector<Seed> seeds;
  ElementwiseState derived =
      extend(kernel, kernel.function.arguments, kernel.function.arguments, kernel.inputs, given, seeds);
  Function& function = derived.function;
  const std::vector<Gradient> tangents = push_forward(function.graph, seeds, kernel.function.results);
  for (std::size_t index = 0; index < tangents.size(); ++index) {
    function.results[index] = settle(function.graph, tangents[index]);
    derived.outputs[index].insert(0, "d_");
  }
  return derived;
}

CallChecker check_inputs(const ElementwiseState& kernel, const Bindings& inputs, bool needs_data) {
  check_count(elementwise_name, "inputs", kernel.inputs.size(), inputs.size());
  CallChecker checker(elementwise_name, needs_data);
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    if (inputs[index].is_number()) continue;
    checker.add(kernel.inputs[index], *inputs[index].tensor);
    if (index < kernel.typed_inputs) checker.promote_with(*inputs[index].tensor);
  }
  return checker;
}

std::optional<Rows> find_rows(const ElementwiseState& kernel, const Bindings& inputs, const Dims& shape) {
  if (!kernel.function.reduces()) return {};
  std::vector<bool> wide;
  for (const Binding& input : inputs) wide.push_back(is_wide(input));
  Rows rows(elementwise_name, kernel.function, shape, wide, 0);
  for (const auto& [input, model] : kernel.seeds) {
    if (!wide[input] || rows.wide[model]) continue;
    fail<ValueError>(elementwise_name, ": ", quote(kernel.inputs[input]),
                     " must have the extent 1 at its end, like the value that it belongs to, but has shape ",
                     format_dims(inputs[input].tensor->shape));
  }
  return rows;
}

void check_fusable(std::string_view operation, const ElementwiseState& kernel) {
  if (!kernel.function.reduces()) return;
  fail<ValueError>(operation,
                   ": an epilogue must work on single elements but this kernel has a reduction. "
                   "Call it on the result instead");
}

Loop elementwise_loop(const Function& function, const std::vector<Role>& roles) {
  Loop loop{function.graph};
  auto role = roles.begin();
  for (const Id argument : function.arguments) loop.ports.push_back({*role++, argument});
  for (Id result : function.results) {
    if (*role == Role::last) {
      const Id total = loop.graph.argument();
      loop.carries.push_back({total, loop.graph.constant(0), accumulate(loop.graph, total, result)});
      result = total;
    }
    loop.ports.push_back({*role++, result});
  }
  return loop;
}

ProgramCall describe_call(const ElementwiseState& kernel, Bindings inputs,
                          std::span<const TensorView> outputs, std::optional<DType> dtype) {
  CallChecker checker = check_inputs(kernel, inputs, true);
  check_count(elementwise_name, "outputs", kernel.outputs.size(), outputs.size());
  LoopCall call{.operation = elementwise_name,
                .shape = checker.shape(),
                .in_double = checker.result_type(dtype) == DType::float64,
                .bindings = std::move(inputs)};
  std::vector<Role> roles;
  roles.reserve(call.bindings.size() + outputs.size());
  for (const Binding& input : call.bindings) roles.push_back(input.is_number() ? Role::scalar : Role::stream);
  const std::int64_t elements = element_count(elementwise_name, call.shape);
  const std::optional<Rows> rows = find_rows(kernel, call.bindings, call.shape);
  for (std::size_t index = 0; index < outputs.size(); ++index) {
    const TensorView& output = outputs[index];
    const bool fits = kernel.may_sum && broadcasts_to(output.shape, call.shape);
    const Id model = rows ? kernel.function.as_wide_as[index] : no_node;
    if (rows && model != no_node) {
      checker.check_target(kernel.outputs[index], output, rows->shape_of(model, call.shape));
    } else {
      checker.check_target(kernel.outputs[index], output, fits ? output.shape : call.shape);
    }
    if (rows) continue;
    roles.push_back(element_count(elementwise_name, output.shape) == elements ? Role::store : Role::last);
    call.bindings.emplace_back(output);
  }
  call.device = checker.device();
  if (rows) return describe_rows(kernel, *rows, std::move(call), std::move(roles), outputs);
  return {program_for(kernel, roles), std::move(call)};
}

}  // namespace detail::kernel

using namespace detail::kernel;

Elementwise::Elementwise(std::shared_ptr<const ElementwiseState> state) : state_(std::move(state)) {}

Elementwise::Elementwise(std::string_view source, std::vector<std::string> inputs,
                         std::vector<std::string> outputs)
    : state_(std::make_shared<const ElementwiseState>(
          define_elementwise(source, std::move(inputs), std::move(outputs)))) {}

const std::vector<std::string>& Elementwise::inputs() const { return state_->inputs; }
const std::vector<std::string>& Elementwise::outputs() const { return state_->outputs; }

Dims Elementwise::shape(std::span<const Argument> inputs) const {
  return check_inputs(*state_, {inputs.begin(), inputs.end()}, false).shape();
}

Dims Elementwise::output_shape(std::span<const Argument> inputs, std::size_t output) const {
  check_index(elementwise_name, "an output", state_->outputs.size(), output);
  const Bindings bindings(inputs.begin(), inputs.end());
  const Dims whole = check_inputs(*state_, bindings, false).shape();
  const std::optional<Rows> rows = find_rows(*state_, bindings, whole);
  const Id model = rows ? state_->function.as_wide_as[output] : no_node;
  return rows && model != no_node ? rows->shape_of(model, whole) : whole;
}

void Elementwise::run(std::span<const Argument> inputs, std::span<const TensorView> outputs,
                      const Context& context, std::optional<DType> dtype) const {
  detail::kernel::run(describe_call(*state_, {inputs.begin(), inputs.end()}, outputs, dtype), context);
}

Elementwise Elementwise::backward(const std::vector<bool>& wanted, const std::vector<bool>& given) const {
  return Elementwise(typed_by_all_inputs(backward_of(*state_, wanted, given)));
}

Elementwise Elementwise::tangent(const std::vector<bool>& given) const {
  return Elementwise(typed_by_all_inputs(tangent_of(*state_, given)));
}

Epilogue Elementwise::bind(std::span<const Argument> arguments) const {
  check_count(elementwise_name, "outputs of an epilogue", 1, state_->outputs.size());
  check_count(elementwise_name, "arguments bound to an epilogue", state_->inputs.size() - 1,
              arguments.size());
  check_fusable(elementwise_name, *state_);
  Epilogue epilogue;
  std::vector<Role> roles = {Role::stream};
  for (const Argument& argument : arguments) {
    roles.push_back(argument.is_scalar() ? Role::scalar : Role::stream);
    if (argument.is_scalar()) {
      epilogue.scalars_.push_back(argument.scalar());
    } else {
      epilogue.tensors_.push_back(argument.tensor());
    }
  }
  roles.push_back(Role::store);
  constexpr std::size_t cached_epilogues = 256;
  static auto* const cache = new detail::BoundedCache<EpilogueProgram>(cached_epilogues);
  epilogue.program_ = cache->get(detail::CacheKey().add(state_->serial, roles),
                                 [&] { return std::make_shared<const EpilogueProgram>(state_, roles); });
  return epilogue;
}

std::string Elementwise::source(std::string_view target, DType dtype) const {
  const bool in_double = CallChecker(elementwise_name, false).result_type(dtype) == DType::float64;
  std::vector<Role> roles(state_->inputs.size(), Role::stream);
  if (state_->function.reduces()) {
    const TensorView input = sample_tensor(dtype, {1 << 14, sample_row});
    const LoopCall call{.operation = elementwise_name,
                        .shape = input.shape,
                        .in_double = in_double,
                        .device = input.device,
                        .bindings = Bindings(roles.size(), input)};
    const Rows rows(elementwise_name, state_->function, call.shape, std::vector(roles.size(), true), 0);
    std::vector<TensorView> outputs;
    for (const Id model : state_->function.as_wide_as)
      outputs.push_back(model == no_node ? input : sample_tensor(dtype, rows.shape_of(model, call.shape)));
    const ProgramCall described = describe_rows(*state_, rows, call, roles, outputs);
    return print_program(*described.program, described.call, target);
  }
  const TensorView tensor = sample_tensor(dtype, {1 << 24});
  roles.resize(roles.size() + state_->outputs.size(), Role::store);
  const LoopCall call{.operation = elementwise_name,
                      .shape = tensor.shape,
                      .in_double = in_double,
                      .device = tensor.device,
                      .bindings = Bindings(roles.size(), tensor)};
  return print_program(*program_for(*state_, roles), call, target);
}

}  // namespace tolva
