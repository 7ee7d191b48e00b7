#include "kernel/launch.hpp"

#include "core/layout.hpp"
#include "core/message.hpp"
#include "gpu/workspace.hpp"
#include "kernel/gpu/printer.hpp"
#include "kernel/gpu/row_printer.hpp"
#include "kernel/lexer.hpp"

namespace tolva::detail::kernel {
namespace {

constexpr std::size_t cached_programs = 1024;

/// Its ports are a source, unless it writes zeros, and the target.
std::shared_ptr<const Program> copy_program(bool writes_zeros) {
  return cached_program(CacheKey().add(writes_zeros), [&] {
    Loop loop;
    const Id value = writes_zeros ? loop.graph.constant(0) : loop.graph.argument();
    if (!writes_zeros) loop.ports.push_back({Role::stream, value});
    loop.ports.push_back({Role::store, value});
    return loop;
  });
}

}  // namespace

std::shared_ptr<const Program> cached_program(const CacheKey& key, FunctionRef<Loop()> make) {
  static auto* const cache = new BoundedCache<Program>(cached_programs);
  return cache->get(key, [&] { return std::make_shared<const Program>(make()); });
}

LoopLauncher::LoopLauncher(const ProgramCall& described) : device_(described.call.device) {
  const auto& [program, call] = described;
  const bool has_elements = element_count(call.operation, call.shape) > 0;
  if (has_elements) add_loop(program, call);
  for (std::size_t port = 0; port < call.bindings.size(); ++port) {
    const Role role = program->schedule.loop.ports[port].role;
    if (is_written(role) && (!has_elements || (role == Role::store && call.steps == 0)))
      add_zeros(call, port);
  }
}

void LoopLauncher::add_pass(const std::shared_ptr<const Program>& program, Pass pass,
                            std::vector<Place> places) {
  for (std::size_t port = 0; port < places.size(); ++port) places[port].offset += pass.operands[port].offset;
  if (device_.is_gpu()) {
    GpuPass on_gpu(*program, pass, device_.index);
    if (on_gpu.scratch_bytes() > 0) places.push_back({{}, static_cast<std::ptrdiff_t>(workspace_bytes_)});
    workspace_bytes_ += on_gpu.scratch_bytes();
    steps_.push_back({std::move(on_gpu), std::move(places)});
  } else {
    steps_.push_back({CpuPass(program, std::move(pass)), std::move(places)});
  }
}

void LoopLauncher::add_loop(const std::shared_ptr<const Program>& program, const LoopCall& call) {
  LoopPlan plan = make_plan(*program, call);
  workspace_bytes_ = plan.workspace_bytes;
  std::vector<Place> places(call.bindings.size());
  for (std::size_t port = 0; port < places.size(); ++port) places[port].port = port;
  for (const StagedResult& result : plan.staged) places[result.port] = {{}, result.offsets[0]};
  add_pass(program, std::move(plan.pass), std::move(places));
  for (StagedResult& result : plan.staged) add_delivery(std::move(result));
}

void LoopLauncher::add_delivery(StagedResult result) {
  for (std::size_t index = 0; index < result.stages.size(); ++index) {
    const bool delivers = result.last_stage_delivers && index + 1 == result.stages.size();
    const Place target = delivers ? Place{result.port, result.delivery.operands[1].offset}
                                  : Place{{}, result.offsets[index + 1]};
    steps_.push_back(
        {Sum{result.stages[index], result.delivery.in_double}, {{{}, result.offsets[index]}, target}});
  }
  if (result.last_stage_delivers) return;
  add_pass(copy_program(false), std::move(result.delivery), {{{}, result.offsets.back()}, {result.port}});
}

/// A sum of nothing.
void LoopLauncher::add_zeros(const LoopCall& call, std::size_t port) {
  const TensorView& target = *call.bindings[port].tensor;
  if (is_empty(target)) return;
  const auto program = copy_program(true);
  const LoopCall fill{
      .operation = call.operation, .shape = target.shape, .device = call.device, .bindings = {target}};
  add_pass(program, make_plan(*program, fill).pass, {{port}});
}

void LoopLauncher::launch(FunctionRef<void*(std::size_t)> address, std::byte* workspace, void* stream) const {
  std::vector<std::byte*> addresses;
  for (const auto& [work, places] : steps_) {
    addresses.resize(places.size());
    for (std::size_t index = 0; index < places.size(); ++index) {
      const auto& [port, offset] = places[index];
      addresses[index] = (port ? static_cast<std::byte*>(address(*port)) : workspace) + offset;
    }
    if (const auto* on_cpu = std::get_if<CpuPass>(&work)) {
      on_cpu->run(addresses);
    } else if (const auto* on_gpu = std::get_if<GpuPass>(&work)) {
      on_gpu->launch(addresses, {device_.index, stream});
    } else if (const auto [stage, in_double] = std::get<Sum>(work); device_.is_gpu()) {
      sum_on_gpu(stage, in_double, addresses[0], addresses[1], {device_.index, stream});
    } else {
      sum_on_cpu(stage, in_double, addresses[0], addresses[1]);
    }
  }
}

void run(const ProgramCall& described, const Context& context) {
  const LoopCall& call = described.call;
  const LoopLauncher launcher(described);
  const Workspace workspace(call.operation, launcher.workspace_bytes(), call.device, context);
  launcher.launch([&](std::size_t port) { return call.bindings[port].address(); }, workspace.data(),
                  context.stream);
}

std::string print_program(const Program& program, const LoopCall& call, std::string_view target) {
  if (target == "cpu") return disassemble(program.bytecode);
  if (target != "cuda") {
    fail<ValueError>(call.operation, ": the target must be 'cuda' or 'cpu' but is ", quote(target));
  }
  const ScheduledLoop& schedule = program.schedule;
  const Pass pass = make_plan(program, call).pass;
  return schedule.loop.has_rows() ? print_row_kernel(schedule, choose_row_variant(schedule, pass))
                                  : print_kernel(schedule, choose_variant(schedule, pass, {}));
}

TensorView sample_tensor(DType dtype, Dims shape) {
  Dims strides = contiguous_strides(shape);
  return {nullptr, dtype, Device::cuda(), std::move(shape), std::move(strides)};
}

}  // namespace tolva::detail::kernel
