#include "einsum/cuda/problem.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <utility>

#include "core/numeric.hpp"
#include "cuda/workspace.hpp"

namespace tolva::detail::einsum::gpu {
namespace {

using Role = Operand::Role;

void drop_tensor(Problem& problem, int slot) {
  problem.tensors[slot] = {};
  for (Loop& loop : problem.loops) loop.stride[slot] = 0;
}

void place_in_workspace(Problem& problem, int slot, const Arrangement& arrangement, DType dtype, int parts) {
  problem.tensors[slot] = {
      problem.tensors[slot].role, dtype, false, 16, {Place::workspace, problem.workspace_used}};
  for (int mode = 0; mode < problem.mode_count(); ++mode) {
    problem.loops[mode].stride[slot] = arrangement.strides[mode];
  }
  const auto bytes = static_cast<std::size_t>(arrangement.size) * parts * item_size(dtype);
  problem.workspace_used += round_up(bytes, workspace_alignment);
}

/// Gives `target` the tensor `from` of `source`, which has the same loops.
void adopt(Problem& target, int slot, Role role, const Problem& source, int from) {
  target.tensors[slot] = source.tensors[from];
  target.tensors[slot].role = role;
  for (int mode = 0; mode < source.mode_count(); ++mode) {
    target.loops[mode].stride[slot] = source.loops[mode].stride[from];
  }
  target.workspace_used = target.workspace_limit = source.workspace_used;
}

void drop_store_work(Problem& problem) {
  problem.applies_alpha = false;
  problem.reads_out = false;
  problem.epilogue = nullptr;
}

bool continues(const Loop& inner, const Loop& outer) {
  if (inner.summed != outer.summed) return false;
  for (int slot = 0; slot < max_tensors; ++slot) {
    if (outer.stride[slot] != inner.stride[slot] * inner.extent) return false;
  }
  return true;
}

}  // namespace

void* Place::resolve(const StepArguments& arguments) const {
  if (argument == workspace) return static_cast<std::byte*>(arguments.workspace) + offset;
  if (argument == slot_out) return arguments.out;
  if (argument >= first_extra) return const_cast<void*>(arguments.extra[argument - first_extra]);
  return const_cast<void*>(argument == slot_a ? arguments.a : arguments.b);
}

bool Problem::sums() const { return std::ranges::any_of(loops, &Loop::summed); }

bool Problem::copies() const {
  return !has(slot_b) && !sums() && std::ranges::find(tensors, Role::factor, &Operand::role) == tensors.end();
}

DType Problem::sum_type() const { return accumulator_type(tensors[copies() ? slot_out : slot_a].dtype); }

bool Problem::only_alpha() const {
  for (int slot = first_extra; slot < tensor_count(); ++slot) {
    if (has(slot) && !multiplies_terms(slot)) return false;
  }
  return !reads_out && !epilogue;
}

bool Problem::multiplies_terms(int slot) const {
  return tensors[slot].role == Role::factor &&
         std::ranges::any_of(loops, [&](const Loop& loop) { return loop.summed && loop.stride[slot] != 0; });
}

bool Problem::covers(int outer, int inner) const {
  return std::ranges::all_of(
      loops, [&](const Loop& loop) { return loop.stride[outer] != 0 || loop.stride[inner] == 0; });
}

Order Problem::order(int slot) const {
  Order modes;
  for (int mode = 0; mode < mode_count(); ++mode) {
    if (loops[mode].stride[slot] != 0) modes.push_back(mode);
  }
  std::ranges::sort(modes, {}, [&](int mode) { return std::pair(std::abs(loops[mode].stride[slot]), mode); });
  return modes;
}

double Problem::bytes(int slot) const {
  if (!has(slot)) return 0;
  double total = item_size(tensors[slot].dtype);
  for (const Loop& loop : loops) total *= loop.stride[slot] != 0 ? static_cast<double>(loop.extent) : 1;
  return total;
}

double Problem::total_bytes() const {
  double total = reads_out ? bytes(slot_out) : 0;
  for (int slot = 0; slot < tensor_count(); ++slot) total += bytes(slot);
  return total;
}

double Problem::points() const {
  double total = 1;
  for (const Loop& loop : loops) total *= static_cast<double>(loop.extent);
  return total;
}

int Problem::vector_width(int slot) const {
  const Order modes = order(slot);
  if (modes.empty() || loops[modes[0]].stride[slot] != 1) return 1;
  std::int64_t width = std::max(tensors[slot].alignment / item_size(tensors[slot].dtype), 1);
  for (const int mode : modes)
    width = std::gcd(width, mode == modes[0] ? loops[mode].extent : loops[mode].stride[slot]);
  return static_cast<int>(width);
}

std::size_t Problem::workspace_left() const {
  return workspace_limit > workspace_used
             ? (workspace_limit - workspace_used) / workspace_alignment * workspace_alignment
             : 0;
}

Problem make_problem(const Step& step, const cuda::DeviceInfo& device) {
  Problem problem;
  for (const bool summed : {false, true}) {
    for (const Mode& mode : summed ? step.summed : step.free) {
      Loop loop{mode.extent, summed, {mode.a, step.inputs == 2 ? mode.b : 0, summed ? 0 : mode.out}};
      std::copy_n(mode.extra.begin(), step.extras.size(), loop.stride.begin() + first_extra);
      problem.loops.push_back(loop);
    }
  }
  problem.tensors = {
      {Role::input, step.input, step.conj_a, step.alignment_a, {slot_a}},
      {step.inputs == 2 ? Role::input : Role::absent, step.input, step.conj_b, step.alignment_b, {slot_b}},
      {Role::output, step.output, false, step.alignment_out, {slot_out}}};
  for (const Extra& extra : step.extras) {
    const Role role = extra.role == Extra::Role::factor ? Role::factor : Role::epilogue_argument;
    problem.tensors.push_back({role, extra.dtype, extra.conj, extra.alignment, {problem.tensor_count()}});
  }
  for (Operand& tensor : problem.tensors) tensor.conj = tensor.conj && is_complex(tensor.dtype);
  problem.reads_out = step.reads_out;
  problem.precision = step.precision;
  problem.epilogue = step.epilogue;
  problem.workspace_limit = step.workspace_limit;
  problem.device = &device;
  merge_loops(problem);
  return problem;
}

Problem swap_inputs(Problem problem) {
  std::swap(problem.tensors[slot_a], problem.tensors[slot_b]);
  for (Loop& loop : problem.loops) std::swap(loop.stride[slot_a], loop.stride[slot_b]);
  return problem;
}

void merge_loops(Problem& problem) {
  std::vector<Loop>& loops = problem.loops;
  for (Loop& inner : loops) {
    for (std::size_t other = 0; other < loops.size() && inner.extent > 1; ++other) {
      Loop& outer = loops[other];
      if (&outer == &inner || outer.extent == 1 || !continues(inner, outer)) continue;
      inner.extent *= std::exchange(outer.extent, 1);
      other = static_cast<std::size_t>(-1);  // The longer loop may now meet one that was passed over.
    }
  }
  std::erase_if(loops, [](const Loop& loop) { return loop.extent == 1; });
  if (loops.empty()) loops.emplace_back();
}

Arrangement& Arrangement::append(const Problem& problem, std::span<const int> modes, int padding) {
  for (const int mode : modes) {
    strides[mode] = size;
    size *= problem.loops[mode].extent;
  }
  size = round_up(size, padding);
  return *this;
}

Problem repack_input(Problem& problem, int slot, const Arrangement& arrangement) {
  Problem copy = problem;
  adopt(copy, slot_a, Role::input, problem, slot);
  drop_tensor(copy, slot_b);
  for (int extra = first_extra; extra < problem.tensor_count(); ++extra) {
    const bool moves = problem.multiplies_terms(extra) && problem.covers(slot, extra);
    drop_tensor(moves ? problem : copy, extra);
  }
  place_in_workspace(problem, slot, arrangement, problem.tensors[slot].dtype, 1);
  adopt(copy, slot_out, Role::output, problem, slot);
  drop_store_work(copy);
  for (Loop& loop : copy.loops) {
    loop.summed = false;
    if (loop.stride[slot_out] == 0) loop.extent = 1;
  }
  merge_loops(copy);
  return copy;
}

Problem defer_output(Problem& problem, const Arrangement& arrangement, DType dtype, int parts) {
  Problem finish = problem;
  drop_tensor(finish, slot_b);
  for (int extra = first_extra; extra < problem.tensor_count(); ++extra) {
    drop_tensor(problem.multiplies_terms(extra) ? finish : problem, extra);
  }
  place_in_workspace(problem, slot_out, arrangement, dtype, parts);
  drop_store_work(problem);
  adopt(finish, slot_a, Role::input, problem, slot_out);
  std::erase_if(finish.loops, [](const Loop& loop) { return loop.summed; });
  finish.loops.push_back({parts, true, {arrangement.size}});
  merge_loops(finish);
  return finish;
}

}  // namespace tolva::detail::einsum::gpu
