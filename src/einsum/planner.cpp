#include "einsum/planner.hpp"

#include <algorithm>
#include <numeric>

#include "core/message.hpp"
#include "core/numeric.hpp"
#include "einsum/arrange.hpp"
#include "einsum/lower.hpp"
#include "einsum/order/search.hpp"
#include "einsum/slicing.hpp"

namespace tolva::detail::einsum {
namespace {

/// All that a CPU thread may take beyond the result when there are at most two operands.
constexpr std::size_t bytes_per_thread = std::size_t{32} << 20;

/// Under a limit, this much is kept for the kernels' own workspace if it can be.
constexpr std::size_t kernel_bytes_per_thread = std::size_t{8} << 20;

/// Slicing that makes a contraction this many times slower, and also slow, would look like a hang.
constexpr double worst_slowdown = 1000;
constexpr double slow_cost = 1e13;

Machine find_machine(Device device, int threads) {
  if (!device.is_cuda()) return {std::nullopt, threads};
  try {
    return {cuda::device_info(device.index)};
  } catch (const Error&) {
    return {cuda::DeviceInfo{.index = device.index}};
  }
}

class Planner {
 public:
  Planner(const Call& call, int threads)
      : call_(call),
        program_{.form = normalize(call), .device = call.operands.front().device},
        extents_(program_.form.problem.extents),
        machine_(find_machine(program_.device, threads)),
        model_(program_.device, program_.form.dtype, call.options.precision) {}

  Program plan() {
    const Network& network = program_.form.network;
    const auto plain = [&] { return find_order(network, model_, call_.options, false); };
    const bool may_fuse = network.inputs.size() > 2 && network.inputs.size() <= exact_operands;
    const auto hopeful = may_fuse ? find_order(network, model_, call_.options, true) : plain();
    // An order that counts on fusion is kept only if the back end fuses all of it.
    if (!try_order(*hopeful, may_fuse && *hopeful != *plain())) try_order(*plain(), false);
    return std::move(program_);
  }

 private:
  bool try_order(const Order& order, bool needs_fusion) {
    const Tree tree(program_.form.network, model_, order);
    ScheduleChoices choices{.fuses = std::vector<bool>(tree.size(), true)};
    for (int attempt = 1;; ++attempt) {
      const std::vector<int> refused = try_choices(tree, choices);
      if (refused.empty()) break;
      for (const int number : refused) {
        const Pass& pass = program_.schedule.passes[number];
        if (!pass.factors.empty()) {
          if (needs_fusion) return false;
          choices.fuses[pass.node] = false;
        } else if (pass.applies_epilogue) {
          choices.fuses_epilogue = false;
        } else {
          fail<RuntimeError>("einsum: no kernel was found for a step");
        }
      }
      if (attempt == 3) choices.fuses.assign(tree.size(), false);
    }
    program_.path = call_.options.path ? *call_.options.path : to_path(order);
    program_.flops = count_flops();
    return true;
  }

  std::vector<int> try_choices(const Tree& tree, const ScheduleChoices& choices) {
    program_.schedule = arranged_schedule(tree, choices);
    program_.block = extents_;
    std::size_t limit = call_.options.memory_limit.value_or(SIZE_MAX);
    if (!machine_.gpu && call_.operands.size() <= 2 && !call_.overlaps) {
      const std::size_t promised = bytes_per_thread * machine_.threads;
      if (promised < limit && fit(tree, choices, promised)) limit = promised;
    }
    if (limit == call_.options.memory_limit && !fit(tree, choices, limit)) {
      fail<MemoryError>("einsum: no way was found to keep temporaries within the memory_limit of ", limit,
                        " bytes; without a limit they take ",
                        format_bytes(static_cast<double>(memory().bytes)));
    }
    program_.sliced.clear();
    for (int label = 0; label < std::ssize(extents_); ++label) {
      if (program_.block[label] < extents_[label]) program_.sliced.push_back(label);
    }
    std::ranges::stable_partition(program_.sliced, [&](int label) { return is_free(label); });
    const MemoryMap map = memory();
    program_.workspace_bytes = map.bytes;
    program_.body = {};
    if (map.bytes == SIZE_MAX) return {};
    return lower(program_, map, call_.options, machine_, limit);
  }

  Schedule arranged_schedule(const Tree& tree, const ScheduleChoices& choices) const {
    Schedule schedule = make_schedule(call_, program_.form, tree, choices);
    arrange_temporaries(schedule, extents_, model_);
    return schedule;
  }

  MemoryMap memory() const {
    return map_memory(program_.schedule, extents_, program_.block, machine_.alignment());
  }

  bool fit(const Tree& tree, const ScheduleChoices& choices, std::size_t limit) {
    const std::size_t reserve = std::min(limit / 4, kernel_bytes_per_thread * machine_.threads);
    return slice(tree, choices, limit - reserve) || slice(tree, choices, limit);
  }

  /// Slices the result's labels alone, or also summed ones, which takes a schedule that accumulates.
  bool slice(const Tree& tree, ScheduleChoices choices, std::size_t limit) {
    if (memory().bytes <= limit) return true;
    if (program_.form.sums_nothing) return false;
    const double unsliced = sliced_cost(program_.schedule, extents_, extents_, model_);
    double least = std::max(worst_slowdown * unsliced, slow_cost);
    bool found = false;
    for (const bool slices_sums : {false, true}) {
      choices.slices_sums = slices_sums;
      const Schedule schedule = arranged_schedule(tree, choices);
      std::optional<Slicing> slicing =
          find_slicing(schedule, extents_, model_, sliceable(slices_sums), limit, machine_.alignment());
      if (!slicing || !(slicing->cost < 0.95 * least)) continue;
      least = slicing->cost;
      found = true;
      program_.schedule = std::move(slicing->schedule);
      program_.block = slicing->block;
    }
    return found;
  }

  std::vector<bool> sliceable(bool sums_too) const {
    std::vector<bool> allowed(extents_.size(), sums_too);
    for (const int label : program_.form.problem.output) allowed[label] = true;
    for (std::size_t operand = 0; operand < call_.entries.size(); ++operand) {
      if (!call_.is_sparse(operand)) continue;
      for (const int label : program_.form.problem.inputs[operand]) allowed[label] = false;
    }
    return allowed;
  }

  bool is_free(int label) const { return std::ranges::count(program_.form.problem.output, label) > 0; }

  /// A pass that lacks a sliced label is repeated for each of its slices.
  double count_flops() const {
    double flops = 0;
    for (const Pass& pass : program_.schedule.passes) {
      double repeats = 1;
      for (const int label : program_.sliced) {
        if (pass.phase == Phase::setup || std::ranges::binary_search(program_.schedule.labels(pass), label))
          continue;
        repeats *= static_cast<double>(ceil_div(extents_[label], program_.block[label]));
      }
      flops += repeats * pass.flops;
    }
    return flops;
  }

  const Call& call_;
  Program program_;
  Dims extents_;
  Machine machine_;
  CostModel model_;
};

}  // namespace

Program plan_program(const Call& call, int threads) { return Planner(call, threads).plan(); }

}  // namespace tolva::detail::einsum
