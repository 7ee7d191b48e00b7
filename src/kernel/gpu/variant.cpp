#include "kernel/gpu/variant.hpp"

#include <algorithm>

namespace tolva::detail::kernel {
namespace {

constexpr int widest_access = 16;
/// The bytes of registers that a thread may fill with what it holds across steps.
constexpr int held_bytes_budget = 512;
/// A step of at most so many instructions needs no more than so many registers for its temporaries.
constexpr int short_step = 64;
constexpr int working_registers = 44;
/// Below so many threads for each multiprocessor, latency and not bandwidth sets the pace.
constexpr int busy_threads = 512;
/// No GPU has warps of fewer lanes.
constexpr int least_warp_size = 32;

static_assert(widest_access / 2 <= min_fold && max_fold <= least_warp_size,
              "a fold is the lanes of some threads of a warp");

/// What one element takes.
struct Needs {
  int narrowest = widest_access;  ///< The least item size of a tensor that moves at each step.
  int loaded_bytes = 0;           ///< At each step.
  int replayed_bytes = 0;         ///< At each step.
  int lasting_bytes = 0;
  int instructions = 0;  ///< At each step.

  int held_bytes(int chunk) const { return chunk * (loaded_bytes + replayed_bytes) + lasting_bytes; }
};

Needs count_needs(const ScheduledLoop& schedule, const Pass& pass) {
  const Loop& loop = schedule.loop;
  const int real = item_size(pass.compute_type());
  Needs needs{.replayed_bytes = real * static_cast<int>(loop.replayed.size()),
              .lasting_bytes =
                  real * static_cast<int>(loop.carries.size() + loop.replayed.size() + loop.totals.size()),
              .instructions = count_instructions(loop.graph, schedule.step) +
                              count_instructions(loop.graph, schedule.replay)};
  for (std::size_t index = 0; index < loop.ports.size(); ++index) {
    const auto [role, node] = loop.ports[index];
    if (node == no_node) continue;
    if (role == Role::fixed) needs.lasting_bytes += real;
    if (!is_per_step(role)) continue;
    const int size = item_size(pass.operands[index].dtype);
    needs.narrowest = std::min(needs.narrowest, size);
    needs.instructions += 2;
    if (role == Role::stream) needs.loaded_bytes += size;
  }
  return needs;
}

Access access_of(const Operand& operand, int lanes) {
  if (operand.folded) return Access::folded;
  if (lanes == 1) return Access::packed;
  const std::int64_t inner = operand.strides.back();
  if (inner != 1) return inner == 0 ? Access::repeated : Access::strided;
  const int size = item_size(operand.dtype);
  const int needed = std::min(widest_access, lanes * size);
  const auto keeps_alignment = [&](std::int64_t stride) { return stride * size % needed == 0; };
  const bool aligned = operand.alignment >= needed && keeps_alignment(operand.time_stride) &&
                       std::all_of(operand.strides.begin(), operand.strides.end() - 1, keeps_alignment);
  return aligned ? Access::packed : Access::strided;
}

bool moves_in_packs(const Loop& loop, const Pass& pass, int lanes) {
  for (std::size_t index = 0; index < loop.ports.size(); ++index) {
    if (is_per_step(loop.ports[index].role) && access_of(pass.operands[index], lanes) == Access::strided)
      return false;
  }
  return true;
}

int choose_lanes(const Loop& loop, const Pass& pass, const Needs& needs, int chunk, std::int64_t full_grid) {
  // Over several steps, more than four lanes cost registers and time to compile, and gain nothing.
  int lanes = std::min(chunk > 1 ? 4 : min_fold, widest_access / needs.narrowest);
  // A lone stream of halves has so much arithmetic to its bytes that finding the position would show.
  if (chunk == 1 && lanes == min_fold && needs.loaded_bytes == 2 && loop.carries.empty()) lanes *= 2;
  while (lanes > 1 && (lanes * needs.held_bytes(chunk) > held_bytes_budget * 5 / 8 ||
                       lanes * chunk * needs.instructions > code_budget ||
                       pass.elements() < full_grid * (chunk > 1 ? lanes : 1))) {
    lanes /= 2;
  }
  // A single step has only its lanes to keep loads in flight, so it keeps them even if they move one by one.
  const std::int64_t inner = pass.extents.back();
  if (chunk == 1 && inner >= 64) return moves_in_packs(loop, pass, lanes) ? lanes : std::min(lanes, 4);
  while (lanes > 1 && (inner % lanes != 0 || !moves_in_packs(loop, pass, lanes))) lanes /= 2;
  return lanes;
}

}  // namespace

int count_instructions(const Graph& graph, const std::vector<Id>& operations) {
  int total = 0;
  for (const Id id : operations) {
    const Opcode op = graph[id].op;
    const bool shares = (op == Opcode::sigmoid_slope && graph.has(Opcode::sigmoid, graph[id].in[0])) ||
                        (op == Opcode::tanh_slope && graph.has(Opcode::tanh, graph[id].in[0]));
    const bool is_long = op == Opcode::pow || op == Opcode::atan2 || (op >= Opcode::sin && op <= Opcode::tan);
    total += is_long ? 60 : shares ? 3 : op >= Opcode::sqrt && op <= Opcode::sigmoid_slope ? 12 : 1;
  }
  return total;
}

void describe_tensors(const Loop& loop, const Pass& pass, int lanes, std::vector<Variant::Tensor>& tensors,
                      std::vector<int>& layouts) {
  for (std::size_t index = 0; index < loop.ports.size(); ++index) {
    const Operand& operand = pass.operands[index];
    Variant::Tensor& tensor = tensors.emplace_back();
    if (loop.ports[index].role == Role::scalar || loop.ports[index].node == no_node) continue;
    const auto same = std::ranges::find_if(layouts, [&](int port) {
      return pass.operands[port].time_stride == operand.time_stride &&
             pass.operands[port].strides == operand.strides;
    });
    tensor = {operand.dtype, access_of(operand, lanes), static_cast<int>(same - layouts.begin())};
    if (same == layouts.end()) layouts.push_back(static_cast<int>(index));
  }
}

void Variant::add_to(CacheKey& key) const {
  key.add(in_double, rank, lanes, chunk, chunks_ahead, resident_blocks, unrolled, tries_first, whole_chunks,
          ragged, huge);
  for (const Tensor& tensor : tensors) key.add(tensor.dtype, tensor.access, tensor.layout);
}

Variant choose_variant(const ScheduledLoop& schedule, const Pass& pass, const gpu::DeviceInfo& device) {
  const Loop& loop = schedule.loop;
  const Needs needs = count_needs(schedule, pass);
  const std::int64_t full_grid = std::int64_t{device.multiprocessors} * busy_threads;
  const bool is_small = pass.elements() < full_grid;
  Variant variant{.in_double = pass.in_double, .rank = static_cast<int>(pass.extents.size())};

  const int step_bytes = std::max(needs.loaded_bytes + needs.replayed_bytes, 4);
  variant.unrolled = checkpoint_interval * needs.instructions <= code_budget &&
                     checkpoint_interval * step_bytes <= held_bytes_budget;
  if (pass.steps > 1 && (variant.unrolled || loop.backward)) {
    variant.chunk =
        pass.steps <= checkpoint_interval / 2 && !is_small ? checkpoint_interval / 2 : checkpoint_interval;
  }
  variant.lanes = choose_lanes(loop, pass, needs, variant.chunk, full_grid);
  if (is_small && variant.unrolled && pass.steps > checkpoint_interval) {
    // Half types take a whole register each, and two sets of loads are held.
    const int by_registers = held_bytes_budget / (checkpoint_interval * step_bytes);
    const int by_code = code_budget / 2 / (checkpoint_interval * std::max(needs.instructions, 1));
    variant.chunks_ahead = std::min({by_registers, by_code, loop.backward ? 2 : 4});
  }
  // With many elements, memory hides a careful guard in all but the half types. A single step, which may
  // overwrite its source, cannot be taken again.
  const bool absorbs = std::ranges::any_of(
      schedule.step, [&](Id id) { return loop.graph[id].op == Opcode::absorbing_multiply; });
  variant.tries_first =
      variant.chunks_ahead > 0 || (absorbs && needs.narrowest <= 2 && variant.unrolled && variant.chunk > 1);
  variant.whole_chunks = (variant.chunk == 1 || !is_small) && pass.steps % variant.chunk == 0;
  if (loop.backward && !is_small && !pass.in_double && needs.instructions <= short_step) {
    // Left alone, the compiler interleaves the steps until too few warps fit to keep memory busy.
    const int registers = variant.lanes * needs.held_bytes(variant.chunk) / 4 + working_registers;
    variant.resident_blocks = std::clamp(256 / registers, 1, 3);
  }
  variant.ragged = pass.extents.back() % variant.lanes != 0;
  variant.huge =
      pass.elements() / pass.extents.back() * ceil_div(pass.extents.back(), variant.lanes) > INT32_MAX;
  describe_tensors(loop, pass, variant.lanes, variant.tensors, variant.layouts);
  return variant;
}

}  // namespace tolva::detail::kernel
