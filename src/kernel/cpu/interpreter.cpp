#include "kernel/cpu/interpreter.hpp"

#include <algorithm>
#include <memory>
#include <utility>

#include "core/cancel.hpp"
#include "cpu/memory.hpp"
#include "cpu/parallel.hpp"
#include "kernel/cpu/machine.hpp"
#include "kernel/cpu/row_pass.hpp"
#include "tolva/settings.hpp"

namespace tolva::detail::kernel {
namespace {

constexpr std::int64_t sums_between_polls = 4096;

}  // namespace

CpuPass::CpuPass(std::shared_ptr<const Program> code, Pass planned)
    : program(std::move(code)), pass(std::move(planned)), extents(pass.operands.size(), pass.extents) {
  for (std::size_t port = 0; port < extents.size(); ++port) {
    if (program->schedule.loop.is_narrow(port)) extents[port].back() = 1;
    merge_neighbours(extents[port], {&pass.operands[port], 1});
  }
}

void CpuPass::run(Addresses addresses) const {
  if (pass.in_pieces) return run_in_pieces(*this, addresses);
  if (program->schedule.loop.has_rows()) return run_in_rows(*this, addresses);
  const Bytecode& code = program->bytecode;
  const std::int64_t elements = pass.elements();
  const std::int64_t block_items = block_bytes / item_size(pass.compute_type());
  const std::int64_t task_elements = least_task(code, pass);
  const int threads = static_cast<int>(
      std::min<std::int64_t>(get_num_threads(), ceil_div(elements, std::max(task_elements, block_items))));

  const int tile_blocks = static_cast<int>(
      std::min<std::int64_t>(best_tile_blocks(code, pass), ceil_div(elements, block_items * threads)));
  const std::int64_t tile = tile_blocks * block_items;
  // Few long tasks: threads then take their page faults on different pages.
  const std::int64_t task =
      round_up(std::max(task_elements, ceil_div(elements, std::int64_t{threads} * 4)), tile);

  const std::size_t bytes = scratch_bytes(code, tile_blocks);
  const cpu::Buffer scratch = cpu::allocate(bytes * threads);
  cpu::parallel_tasks(ceil_div(elements, task), threads, [&](std::int64_t index, int thread) {
    Machine machine(*this, addresses, {code, scratch.get() + thread * bytes, tile_blocks});
    const std::int64_t end = std::min(elements, (index + 1) * task);
    for (std::int64_t begin = index * task; begin < end; begin += tile) {
      machine.run_tile(begin, std::min(tile, end - begin));
    }
  });
}

void sum_on_cpu(const SumStage& stage, bool in_double, const std::byte* source, std::byte* target) {
  const Routines& simd = active_routines(in_double);
  cpu::parallel_for(stage.groups * stage.width, sums_between_polls,
                    [&](std::int64_t begin, std::int64_t end) {
                      for (; begin < end; begin += sums_between_polls) {
                        stop_if_cancelled();
                        simd.sum(stage, source, target, begin, std::min(end, begin + sums_between_polls));
                      }
                    });
}

template <class T>
void apply_in_place(const Bytecode& code, T* values, std::int64_t count, const T* const* tensors,
                    const double* scalars, ApplyOptions options) {
  constexpr std::int64_t block_items = block_bytes / sizeof(T);
  constexpr int tile_blocks = min_tile_blocks;
  const Routines& simd = active_routines(sizeof(T) == 8);

  // Only an epilogue of hundreds of operations outgrows the stack.
  alignas(cache_line) std::array<std::byte, 32 << 10> stack;  // NOLINT(*-member-init)
  const std::size_t tile_bytes = scratch_bytes(code, tile_blocks);
  const std::size_t register_bytes = code.registers.size() * sizeof(std::byte*);
  const std::size_t bytes = tile_bytes + register_bytes + std::span(code.step).size_bytes();
  const cpu::Buffer heap = bytes > stack.size() ? cpu::allocate(bytes) : nullptr;
  const Scratch scratch{code, heap ? heap.get() : stack.data(), tile_blocks};
  auto** registers = reinterpret_cast<std::byte**>(scratch.memory + tile_bytes);

  scratch.prepare(registers, simd);
  for (const auto [role, id] : code.ports) {
    if (role != Role::scalar) continue;
    if (id != no_node) simd.fill_block(registers[id], *scalars);
    ++scalars;
  }
  if (!code.once.empty()) simd.execute(code.once, registers, 1, nullptr);

  const std::span step(reinterpret_cast<Instruction*>(scratch.memory + tile_bytes + register_bytes),
                       code.step.size());
  std::ranges::uninitialized_copy(code.step, step);
  // `tensor` is -1 for the values.
  const auto each_stream = [&](bool singles, auto action) {
    int tensor = -2;
    for (const auto [role, id] : code.ports) {
      if (role != Role::stream) continue;
      ++tensor;
      const bool is_single = tensor >= 0 && tensor < 32 && (options.single >> tensor & 1U) != 0;
      if (id != no_node && is_single == singles)
        action(id, tensor < 0 ? values : const_cast<T*>(tensors[tensor]));
    }
  };
  each_stream(true, [&](Id id, T* source) {
    simd.fill_block(registers[id], *source);
    for (Instruction& instruction : step) {
      for (int index = 0; index < 3; ++index)
        instruction.uniform |= instruction.in[index] == id ? 1U << index : 0;
    }
  });

  const Id result = code.ports.back().node;
  // A lone instruction leaves nothing in a tile.
  const std::int64_t most_blocks = step.size() == 1 ? INT32_MAX / block_bytes : tile_blocks;
  T* const target = options.streamed_to != nullptr ? static_cast<T*>(options.streamed_to) : values;
  const std::int64_t to_line =
      -reinterpret_cast<std::uintptr_t>(options.streamed_to) % cache_line / sizeof(T);
  for (Run run{0, 0}; (run.offset += run.count) < count;) {
    const std::int64_t left = (run.offset < to_line ? std::min(to_line, count) : count) - run.offset;
    const bool direct = left >= block_items;
    run.count = direct ? std::min(left / block_items, most_blocks) * block_items : left;
    const Footprint footprint{dtype_of<T>(), 1, {&run, 1}};
    each_stream(false, [&](Id id, T* source) {
      registers[id] = direct ? reinterpret_cast<std::byte*>(source + run.offset) : scratch.home(id);
      if (!direct) simd.load(registers[id], reinterpret_cast<std::byte*>(source), footprint);
    });
    registers[result] = direct ? reinterpret_cast<std::byte*>(target + run.offset) : scratch.home(result);
    simd.execute(step, registers, static_cast<int>(ceil_div(run.count, block_items)),
                 direct && target != values ? registers[result] : nullptr);
    if (!direct) simd.store(registers[result], reinterpret_cast<std::byte*>(target), footprint);
  }
}

template void apply_in_place(const Bytecode&, float*, std::int64_t, const float* const*, const double*,
                             ApplyOptions);
template void apply_in_place(const Bytecode&, double*, std::int64_t, const double* const*, const double*,
                             ApplyOptions);

}  // namespace tolva::detail::kernel
