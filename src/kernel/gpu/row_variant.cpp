#include "kernel/gpu/row_variant.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

namespace tolva::detail::kernel {
namespace {

constexpr int most_lanes = 4;
constexpr int largest_team = 512;
constexpr int least_row_block = 128;
/// A thread adds up at most so many terms without compensation.
constexpr int most_plain_terms = 32;
/// The registers that a block may fill with what it holds, and that one thread may.
constexpr int held_by_block = 40 << 10;
constexpr int held_by_thread = 144;
constexpr int group_bytes_budget = 32 << 10;

static_assert(max_grouped_operands * max_group_elements * sizeof(double) <= group_bytes_budget);

/// A scan needs many threads, since its steps are in a row. A single step needs many loads in flight.
int elements_of_thread(const Pass& pass) {
  const std::int64_t length = pass.extents.back();
  return pass.timed || length < 64 ? 4 : length < 256 ? 8 : 16;
}

/// The registers of a thread that has so many elements.
struct HeldRegisters {
  HeldRegisters(const Loop& loop, const Pass& pass, std::int64_t elements) {
    const int real = item_size(pass.compute_type()) / 4;
    replayed = elements * real * std::ssize(loop.replayed);
    lasting = elements * real * (std::ssize(loop.carries) + std::ssize(loop.totals));
    for (std::size_t index = 0; index < loop.ports.size(); ++index) {
      const auto [role, node] = loop.ports[index];
      if (node == no_node || (role != Role::fixed && role != Role::stream)) continue;
      // The compiler keeps a half type as a float once it has converted it.
      const int each = std::max(real, item_size(pass.operands[index].dtype) / 4);
      (role == Role::fixed ? lasting : loaded) += (loop.is_narrow(index) ? 1 : elements) * each;
    }
  }

  std::int64_t with_chunk(int chunk) const { return lasting + chunk * (loaded + replayed); }

  std::int64_t loaded = 0;
  std::int64_t replayed = 0;
  std::int64_t lasting = 0;
};

}  // namespace

void RowVariant::add_to(CacheKey& key) const {
  key.add(in_double, outer_rank, lanes, team, compensated, packs, in_pieces, ragged, block, chunk,
          group_steps);
  for (const Variant::Tensor& tensor : tensors) key.add(tensor.dtype, tensor.access, tensor.layout);
}

std::vector<int> find_levels(const Graph& graph) {
  std::vector<int> levels(graph.size());
  for (Id id = 0; id < graph.size(); ++id) {
    for (const Id operand : graph[id].operands()) levels[id] = std::max(levels[id], levels[operand]);
    if (is_reduction(graph[id].op)) ++levels[id];
  }
  return levels;
}

RowVariant choose_row_variant(const ScheduledLoop& schedule, const Pass& pass) {
  const Loop& loop = schedule.loop;
  const std::int64_t length = pass.extents.back();
  RowVariant variant{.in_double = pass.in_double,
                     .outer_rank = static_cast<int>(pass.extents.size()) - 1,
                     .lanes = static_cast<int>(std::gcd<std::int64_t>(length, most_lanes))};
  const std::uint64_t threads = ceil_div(length, elements_of_thread(pass));
  variant.team = static_cast<int>(std::min<std::uint64_t>(std::bit_ceil(threads), largest_team));
  const std::int64_t packs = ceil_div(length, variant.team * variant.lanes);
  const std::int64_t elements = packs * variant.lanes;
  variant.compensated = elements > most_plain_terms;
  variant.in_pieces = pass.in_pieces;
  variant.ragged = pass.in_pieces || elements * variant.team != length;
  variant.block =
      pass.row_group > 0 ? pass.row_group * variant.team : std::max(variant.team, least_row_block);

  const HeldRegisters held(loop, pass, elements);
  // What one reduction computes, the compiler keeps for the next.
  const auto reductions =
      std::ranges::count_if(schedule.step, [&](Id id) { return is_reduction(loop.graph[id].op); });
  const std::int64_t between_sweeps = reductions > 1 ? elements * item_size(pass.compute_type()) / 4 : 0;
  const int registers = std::min(held_by_thread, held_by_block / variant.block);
  const std::int64_t code = elements * (count_instructions(loop.graph, schedule.step) +
                                        count_instructions(loop.graph, schedule.replay));
  if (elements <= most_lanes ||
      (!variant.compensated && held.with_chunk(1) + between_sweeps <= registers && code <= code_budget)) {
    variant.packs = static_cast<int>(packs);
    if (pass.steps > 1 && held.with_chunk(checkpoint_interval) <= registers &&
        checkpoint_interval * code <= code_budget)
      variant.chunk = checkpoint_interval;
  } else {
    variant.scratch_rows = static_cast<int>(loop.carries.size() + loop.totals.size() +
                                            checkpoint_interval * loop.replayed.size());
  }

  describe_tensors(loop, pass, variant.lanes, variant.tensors, variant.layouts);
  std::int64_t group_bytes = 0;
  for (std::size_t index = 0; index < loop.ports.size(); ++index) {
    Access& access = variant.tensors[index].access;
    if (loop.is_narrow(index)) access = Access::repeated;
    if (!pass.operands[index].grouped) continue;
    access = Access::folded;
    group_bytes += variant.block * elements * item_size(pass.compute_type());
  }
  if (group_bytes > 0) {
    const auto fitting = std::bit_floor<std::uint64_t>(group_bytes_budget / group_bytes);
    variant.group_steps = static_cast<int>(std::min<std::uint64_t>(fitting, checkpoint_interval));
  }
  return variant;
}

}  // namespace tolva::detail::kernel
