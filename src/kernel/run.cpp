#include "kernel/run.hpp"

#include <algorithm>

#include "core/layout.hpp"
#include "core/message.hpp"
#include "cuda/workspace.hpp"
#include "kernel/cpu/interpreter.hpp"
#include "kernel/cuda/launch.hpp"
#include "kernel/cuda/printer.hpp"
#include "kernel/lexer.hpp"

namespace tolva::detail::kernel {
namespace {

/// Whether two results may have an element in common. Exact for two of one layout, such as interleaved
/// columns.
bool collide(const TensorView& first, const TensorView& second) {
  if (!may_overlap(first, second)) return false;
  if (first.dtype != second.dtype || first.shape != second.shape || first.strides != second.strides)
    return true;
  TensorView both = first;
  both.shape.push_back(2);
  both.strides.push_back((static_cast<const char*>(second.data) - static_cast<const char*>(first.data)) /
                         item_size(first.dtype));
  return overlaps_itself(both);
}

constexpr std::size_t cached_programs = 1024;

/// Ports: a source, which is a tensor or else a scalar, and the target.
std::shared_ptr<const Program> copy_program(Role source) {
  return cached_program(CacheKey().add(source), [&] {
    Loop loop;
    const Id value = loop.graph.argument();
    loop.ports = {{source, value}, {Role::store, value}};
    return loop;
  });
}

void run_pass(const Program& program, const Pass& pass, Device device, const Context& context) {
  if (device.is_cuda()) return run_on_cuda(program, pass, {device.index, context.stream});
  run_on_cpu(program, pass);
}

/// A sum of nothing.
void fill_with_zeros(const TensorView& target, const Problem& problem, const Context& context) {
  if (is_empty(target)) return;
  const Problem fill{.operation = problem.operation,
                     .shape = target.shape,
                     .device = problem.device,
                     .bindings = {{}, {&target}}};
  run(*copy_program(Role::scalar), fill, context);
}

void finish_detour(Detour& detour, std::byte* workspace, Device device, const Context& context) {
  Pass& delivery = detour.delivery;
  for (std::size_t index = 0; index < detour.stages.size(); ++index) {
    const bool delivers = detour.last_stage_delivers && index + 1 == detour.stages.size();
    const std::byte* source = workspace + detour.offsets[index];
    std::byte* target = delivers ? delivery.operands[1].data : workspace + detour.offsets[index + 1];
    if (device.is_cuda()) {
      sum_on_cuda(detour.stages[index], delivery.in_double, source, target, {device.index, context.stream});
    } else {
      sum_on_cpu(detour.stages[index], delivery.in_double, source, target);
    }
  }
  if (detour.last_stage_delivers) return;
  delivery.operands[0].data = workspace + detour.offsets.back();
  run_pass(*copy_program(Role::stream), delivery, device, context);
}

}  // namespace

std::shared_ptr<const Program> cached_program(const CacheKey& key, FunctionRef<Loop()> make) {
  static auto* const cache = new BoundedCache<Program>(cached_programs);
  return cache->get(key, [&] { return std::make_shared<const Program>(make()); });
}

void run(const Program& program, const Problem& problem, const Context& context) {
  const std::vector<Port>& ports = program.schedule.loop.ports;
  const bool has_elements = element_count(problem.operation, problem.shape) > 0;
  if (has_elements) {
    Plan plan = make_plan(program, problem);
    const Workspace workspace(problem.operation, plan.workspace_bytes, problem.device, context);
    for (const Detour& detour : plan.detours)
      plan.pass.operands[detour.port].data = workspace.data() + detour.offsets[0];
    run_pass(program, plan.pass, problem.device, context);
    for (Detour& detour : plan.detours) finish_detour(detour, workspace.data(), problem.device, context);
  }
  for (std::size_t index = 0; index < ports.size(); ++index) {
    const Role role = ports[index].role;
    if (is_written(role) && (!has_elements || (role == Role::store && problem.steps == 0))) {
      fill_with_zeros(*problem.bindings[index].tensor, problem, context);
    }
  }
}

std::string print_program(const Program& program, const Problem& problem, std::string_view target) {
  if (target == "cpu") return disassemble(program.bytecode);
  if (target != "cuda") {
    fail<ValueError>(problem.operation, ": the target must be 'cuda' or 'cpu' but is ", quote(target));
  }
  return print_kernel(program.schedule,
                      choose_variant(program.schedule, make_plan(program, problem).pass, {}));
}

TensorView sample_tensor(DType dtype, Dims shape) {
  Dims strides = contiguous_strides(shape);
  return {nullptr, dtype, Device::cuda(), std::move(shape), std::move(strides)};
}

void Survey::check_source(std::string_view name, const TensorView& tensor) {
  const std::string role = quote(name);
  (needs_data_ ? check_input : check_view)(operation_, role, tensor);
  if (is_complex(tensor.dtype)) {
    fail<TypeError>(operation_, ": kernels work on real numbers but ", role, " has type ", tensor.dtype);
  }
  if (device_.value_or(tensor.device) != tensor.device) {
    fail<ValueError>(operation_, ": all tensors must be on one device but ", role, " is on ", tensor.device,
                     " and those before it on ", *device_);
  }
  device_ = tensor.device;
}

void Survey::add(std::string_view name, const TensorView& tensor, int first_mode) {
  check_source(name, tensor);
  const std::span<const std::int64_t> modes = std::span(tensor.shape).subspan(first_mode);
  for (std::size_t back = 1; back <= std::min(modes.size(), shape_.size()); ++back) {
    const std::int64_t extent = modes[modes.size() - back];
    const std::int64_t known = shape_[shape_.size() - back];
    if (extent == known || extent == 1 || known == 1) continue;
    fail<ValueError>(operation_, ": shapes must broadcast but ", first_mode > 0 ? "a step of " : "",
                     quote(name), " has ", format_dims(modes), " against ", format_dims(shape_));
  }
  if (modes.size() > shape_.size()) shape_.insert(shape_.begin(), modes.size() - shape_.size(), 1);
  for (std::size_t mode = 0; mode < modes.size(); ++mode) {
    if (modes[mode] != 1) shape_[shape_.size() - modes.size() + mode] = modes[mode];
  }
}

void Survey::promote_with(const TensorView& tensor) {
  promoted_ = promote(promoted_.value_or(tensor.dtype), tensor.dtype);
}

DType Survey::result_type(std::optional<DType> chosen) const {
  const DType type = chosen.value_or(promoted_.value_or(DType::float64));
  if (!is_floating(type)) {
    fail<TypeError>(operation_, ": the inputs' type must be float16, bfloat16, float32 or float64 but is ",
                    type);
  }
  return type;
}

void Survey::check_target(std::string_view name, const TensorView& tensor,
                          std::span<const std::int64_t> shape) {
  const std::string role = "the result for " + quote(name);
  device_ = device_.value_or(tensor.device);
  check_output(operation_, role, tensor, shape, *device_);
  if (!can_cast(DType::float32, tensor.dtype)) {
    fail<TypeError>(operation_, ": cannot cast ", role, " from floating point to ", tensor.dtype);
  }
  if (is_empty(tensor)) return;
  if (std::ranges::any_of(targets_, [&](const TensorView& other) { return collide(other, tensor); })) {
    fail<ValueError>(operation_, ": results must not share memory but ", role, " overlaps another");
  }
  targets_.push_back(tensor);
}

bool broadcasts_to(std::span<const std::int64_t> shape, std::span<const std::int64_t> whole) {
  return shape.size() <= whole.size() &&
         std::ranges::equal(shape, whole.last(shape.size()),
                            [](std::int64_t part, std::int64_t all) { return part == all || part == 1; });
}

}  // namespace tolva::detail::kernel
