#include "kernel/plan.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <numeric>

#include "core/function_ref.hpp"
#include "core/layout.hpp"
#include "gpu/workspace.hpp"

namespace tolva::detail::kernel {
namespace {

/// How many terms one stage of a sum adds up in a row.
constexpr std::int64_t sum_radix = 64;
constexpr std::int64_t max_borrowed_steps = 16;

Operand describe(const LoopCall& call, const Port& port, const Binding& binding) {
  Operand operand{.strides = Dims(call.shape.size())};
  if (binding.is_number() || port.node == no_node) return operand;
  const TensorView& tensor = *binding.tensor;
  operand.alignment = alignment_of(tensor.data);
  operand.dtype = tensor.dtype;
  const bool timed = call.timed && has_time(port.role);
  const int time = is_per_step(port.role) ? from_front(call.time_axis, tensor.rank()) : 0;
  auto stride =
      binding.leads ? operand.strides.begin() : operand.strides.end() - (tensor.rank() - (timed ? 1 : 0));
  for (int mode = 0; mode < tensor.rank(); ++mode) {
    if (!timed || mode != time) *stride++ = tensor.shape[mode] == 1 ? 0 : tensor.strides[mode];
  }
  if (!timed || (is_per_step(port.role) && tensor.shape[time] != call.steps)) return operand;
  operand.time_stride = tensor.strides[time];
  if (call.reverse && is_per_step(port.role) && call.steps > 0) {
    operand.offset = (call.steps - 1) * operand.time_stride * item_size(operand.dtype);
    operand.alignment =
        alignment_of(std::bit_cast<void*>(std::bit_cast<std::intptr_t>(tensor.data) + operand.offset));
    operand.time_stride = -operand.time_stride;
  }
  return operand;
}

bool is_broadcast(const Pass& pass, const Operand& operand, bool is_narrow = false) {
  for (std::size_t mode = 0; mode + (is_narrow ? 1 : 0) < pass.extents.size(); ++mode) {
    if (pass.extents[mode] > 1 && operand.strides[mode] == 0) return true;
  }
  return false;
}

/// Walks memory in the order of the first full tensor that is stored, or else read.
void order_modes(const std::vector<Port>& ports, Pass& pass) {
  for (const Role role : {Role::store, Role::stream, Role::last}) {
    for (std::size_t index = 0; index < ports.size(); ++index) {
      if (ports[index].role != role || is_broadcast(pass, pass.operands[index])) continue;
      const Dims& lead = pass.operands[index].strides;
      const auto outer_first = [&](std::size_t a, std::size_t b) {
        return std::abs(lead[a]) > std::abs(lead[b]);
      };
      std::vector<std::size_t> order(lead.size());
      std::iota(order.begin(), order.end(), 0);
      if (std::ranges::is_sorted(order, outer_first)) return;
      std::ranges::stable_sort(order, outer_first);
      const auto permute = [&](Dims& dims) {
        const Dims old = dims;
        for (std::size_t mode = 0; mode < order.size(); ++mode) dims[mode] = old[order[mode]];
      };
      permute(pass.extents);
      for (Operand& operand : pass.operands) permute(operand.strides);
      return;
    }
  }
}

/// Lets `change` rearrange the modes of a pass, apart from a row.
void change_outer_modes(const Loop& loop, Pass& pass, FunctionRef<void()> change) {
  if (!loop.has_rows()) return change();
  std::vector<Dims*> lists = {&pass.extents};
  for (Operand& operand : pass.operands) lists.push_back(&operand.strides);
  std::vector<std::int64_t> of_row;
  for (Dims* list : lists) {
    of_row.push_back(list->back());
    list->pop_back();
  }
  change();
  // A lone row has no neighbour, so no stride should look unaligned.
  if (pass.extents == Dims{1}) {
    for (Operand& operand : pass.operands) operand.strides = {0};
  }
  for (std::size_t index = 0; index < lists.size(); ++index) lists[index]->push_back(of_row[index]);
}

/// The gradient of a scan's input that many rows share is summed over groups of them at each step, so that
/// its temporary is a fraction of the whole.
void group_rows(const Loop& loop, Pass& pass) {
  constexpr int most_rows = 32;
  const std::size_t inner = pass.extents.size() - 2;
  const auto padded = static_cast<std::int64_t>(std::bit_ceil<std::uint64_t>(pass.extents.back()));
  const auto rows = static_cast<int>(std::min<std::int64_t>(most_rows, max_group_elements / padded));
  const auto is_shared = [&](std::size_t port, std::size_t mode) {
    return loop.ports[port].role == Role::store && !loop.is_narrow(port) &&
           pass.operands[port].strides[mode] == 0;
  };
  std::optional<std::size_t> longest;
  for (std::size_t mode = 0; mode <= inner; ++mode) {
    for (std::size_t port = 0; port < loop.ports.size(); ++port) {
      if (is_shared(port, mode) && (!longest || pass.extents[mode] >= pass.extents[*longest])) longest = mode;
    }
  }
  if (!longest || rows < 2 || pass.steps == 0 || pass.extents[*longest] <= rows / 2) return;
  pass.row_group = rows;
  std::swap(pass.extents[*longest], pass.extents[inner]);
  int grouped = 0;
  for (std::size_t port = 0; port < loop.ports.size(); ++port) {
    Operand& operand = pass.operands[port];
    std::swap(operand.strides[*longest], operand.strides[inner]);
    operand.grouped = is_shared(port, inner) && ++grouped <= max_grouped_operands;
  }
}

/// An element-wise loop that sums along an outer mode takes part of that mode as its steps. The sum then
/// starts in registers, and the temporary shrinks by as much.
void borrow_steps(const Loop& loop, Pass& pass, Device device) {
  const std::vector<Port>& ports = loop.ports;
  const std::int64_t most = std::min(max_borrowed_steps, pass.elements() >> (device.is_gpu() ? 18 : 12));
  for (std::size_t mode = 0; mode + 1 < pass.extents.size() && most > 1; ++mode) {
    std::int64_t steps = most;
    while (pass.extents[mode] % steps != 0) --steps;
    bool sums = false;
    for (std::size_t index = 0; index < ports.size(); ++index) {
      if (ports[index].role != Role::last) continue;
      sums = true;
      if (pass.operands[index].strides[mode] != 0) steps = 1;
    }
    if (!sums || steps == 1) continue;
    pass.steps = steps;
    pass.extents[mode] /= steps;
    for (Operand& operand : pass.operands) {
      operand.time_stride = operand.strides[mode];
      operand.strides[mode] *= steps;
    }
    return change_outer_modes(loop, pass, [&] { merge_neighbours(pass.extents, pass.operands); });
  }
}

bool clobbers_a_source(const Loop& loop, const LoopCall& call, const Pass& pass, std::size_t target) {
  const std::vector<Port>& ports = loop.ports;
  const Operand& written = pass.operands[target];
  const TensorView& result = *call.bindings[target].tensor;
  for (std::size_t index = 0; index < ports.size(); ++index) {
    const Binding& source = call.bindings[index];
    if (source.is_number() || is_written(ports[index].role) || ports[index].node == no_node) continue;
    if (source.address() == nullptr || !may_overlap(*source.tensor, result)) continue;
    // A lone result is written after all of its element's sources are read.
    const Operand& read = pass.operands[index];
    const bool in_place = !call.timed && source.address() == result.data && read.dtype == written.dtype &&
                          read.strides == written.strides && !loop.is_narrow(target) &&
                          std::ranges::count_if(ports, is_written, &Port::role) == 1;
    if (!in_place) return true;
  }
  return false;
}

std::ptrdiff_t reserve(LoopPlan& plan, std::string_view operation, const Dims& extents) {
  const std::size_t bytes = byte_count(operation, extents, plan.pass.compute_type());
  return static_cast<std::ptrdiff_t>(
      std::exchange(plan.workspace_bytes, plan.workspace_bytes + round_up(bytes, workspace_alignment)));
}

StagedResult plan_staged(LoopPlan& plan, std::string_view operation, std::size_t port, Role role,
                         bool is_narrow) {
  const Pass& pass = plan.pass;
  Operand& operand = plan.pass.operands[port];
  Operand target = operand;
  Dims extents = pass.extents;
  const bool folded = role == Role::last && target.strides.back() == 0 && pass.fold >= min_fold;
  if (folded) extents.back() = ceil_div(extents.back(), pass.fold);
  if (is_narrow) extents.back() = 1;
  if (target.grouped) extents.end()[-2] = ceil_div(extents.end()[-2], pass.row_group);
  operand = {.dtype = pass.compute_type(),
             .time_stride = has_time(role) ? element_count(operation, extents) : 0,
             .strides = contiguous_strides(folded ? pass.extents : extents),
             .folded = folded,
             .grouped = std::exchange(target.grouped, false)};

  const std::int64_t rows = role == Role::checkpoint ? (pass.steps - 1) / checkpoint_interval : pass.steps;
  extents.insert(extents.begin(), has_time(role) ? rows : 1);
  target.strides.insert(target.strides.begin(), std::exchange(target.time_stride, 0));
  merge_neighbours(extents, {&target, 1});

  StagedResult result{.port = port, .offsets = {reserve(plan, operation, extents)}};
  std::int64_t groups = 1;
  for (std::size_t mode = 0; mode < extents.size(); groups *= extents[mode++]) {
    const std::int64_t inner = contiguous_strides(extents)[mode];
    while (target.strides[mode] == 0 && extents[mode] > 1) {
      const std::int64_t terms = std::exchange(extents[mode], ceil_div(extents[mode], sum_radix));
      result.stages.push_back({groups, terms * inner, extents[mode] * inner});
      result.offsets.push_back(reserve(plan, operation, extents));
    }
  }

  Pass& delivery = result.delivery;
  delivery = {.extents = extents,
              .operands = {{.dtype = pass.compute_type(), .strides = contiguous_strides(extents)}, target},
              .in_double = pass.in_double};
  merge_neighbours(delivery.extents, delivery.operands);
  result.last_stage_delivers = !result.stages.empty() && target.dtype == pass.compute_type() &&
                               delivery.operands[1].strides == Dims{1};
  return result;
}

}  // namespace

LoopPlan make_plan(const Program& program, const LoopCall& call) {
  const Loop& loop = program.schedule.loop;
  const std::vector<Port>& ports = loop.ports;
  LoopPlan plan{
      {.steps = call.steps, .extents = call.shape, .in_double = call.in_double, .timed = call.timed}};
  Pass& pass = plan.pass;
  pass.operands.reserve(ports.size());
  for (std::size_t index = 0; index < ports.size(); ++index) {
    pass.operands.push_back(describe(call, ports[index], call.bindings[index]));
  }
  change_outer_modes(loop, pass, [&] {
    order_modes(ports, pass);
    merge_neighbours(pass.extents, pass.operands);
  });
  pass.in_pieces = loop.has_rows() && !call.timed && pass.extents.back() > longest_whole_row;
  if (!call.timed && !pass.in_pieces) borrow_steps(loop, pass, call.device);
  if (pass.extents.size() > 1)
    pass.fold = loop.has_rows() ? 1 : static_cast<int>(std::gcd<std::int64_t>(pass.extents.back(), max_fold));
  if (loop.has_rows() && loop.backward) group_rows(loop, pass);

  std::vector<std::size_t> indirect;
  for (std::size_t index = 0; index < ports.size(); ++index) {
    const Role role = ports[index].role;
    const Operand& operand = pass.operands[index];
    if (!is_written(role) || (has_time(role) && pass.steps == 0)) continue;
    const bool sums = is_broadcast(pass, operand, loop.is_narrow(index)) ||
                      (role == Role::store && pass.steps > 1 && operand.time_stride == 0);
    if (sums || clobbers_a_source(loop, call, pass, index)) indirect.push_back(index);
  }
  for (const std::size_t index : indirect) {
    plan.staged.push_back(plan_staged(plan, call.operation, index, ports[index].role, loop.is_narrow(index)));
  }
  return plan;
}

}  // namespace tolva::detail::kernel
