#include "einsum/slicing.hpp"

#include <algorithm>
#include <cmath>

#include "core/numeric.hpp"
#include "einsum/memory_map.hpp"

namespace tolva::detail::einsum {
namespace {

/// A label whose last slice is shorter doubles the number of kernels to plan.
constexpr int most_ragged_labels = 3;

/// More cuts than this would make more slices than could ever be run.
constexpr int most_cuts = 256;

/// The elements that lie side by side in a slice of an argument.
double contiguous_run(const Tensor& tensor, const Dims& extents, const Dims& block) {
  double run = 1;
  for (auto axis = tensor.axes.rbegin(); axis != tensor.axes.rend(); ++axis) {
    run *= static_cast<double>(block[axis->label]);
    if (!tensor.packed && block[axis->label] < extents[axis->label]) return run;
  }
  return HUGE_VAL;
}

class Slicer {
 public:
  Slicer(const Schedule& schedule, const Dims& extents, const CostModel& model)
      : schedule_(schedule), extents_(extents), model_(model), lifetimes_(lifetimes(schedule)) {
    for (const Pass& pass : schedule.passes) {
      if (pass.phase == Phase::slice) passes_.push_back({&pass, schedule.labels(pass), pass.tensors()});
    }
  }

  /// For each tensor, whether it is a temporary that comes out the same in every slice.
  std::vector<bool> invariants(const Dims& block) const {
    std::vector<bool> invariant(schedule_.tensors.size());
    const auto is_sliced = [&](int label) { return block[label] < extents_[label]; };
    for (const auto& [pass, labels, tensors] : passes_) {
      const auto is_steady = [&](int number) {
        return number == pass->output || invariant[number] || !schedule_.tensors[number].packed;
      };
      invariant[pass->output] = schedule_.tensors[pass->output].packed && pass->blend == Blend::overwrite &&
                                std::ranges::none_of(labels, is_sliced) &&
                                std::ranges::all_of(tensors, is_steady);
    }
    return invariant;
  }

  Schedule hoisted(const Dims& block) const {
    const std::vector<bool> invariant = invariants(block);
    Schedule schedule = schedule_;
    for (Pass& pass : schedule.passes) {
      if (invariant[pass.output]) {
        pass.phase = Phase::setup;
        continue;
      }
      for (const int number : pass.tensors()) {
        if (invariant[number]) schedule.tensors[number].fix_strides(extents_);
      }
    }
    std::ranges::stable_sort(schedule.passes, {}, &Pass::phase);
    return schedule;
  }

  double cost(const Dims& block, bool hoists = true) const {
    const std::vector<bool> invariant = invariants(block);
    double slices = 1;
    for (std::size_t label = 0; label < block.size(); ++label) {
      if (block[label] < extents_[label])
        slices *= static_cast<double>(ceil_div(extents_[label], block[label]));
    }
    double total = 0;
    for (const auto& [pass, labels, tensors] : passes_) {
      double terms = 1;
      for (const int label : labels) terms *= static_cast<double>(block[label]);
      double cost = model_.launch + terms;
      for (const int number : tensors) {
        // Slices of an argument come from main memory however small they are, in whole cache lines.
        const Tensor& tensor = schedule_.tensors[number];
        const double run_bytes = contiguous_run(tensor, extents_, block) * item_size(tensor.dtype);
        const double size = tensor.size(block);
        const double whole = tensor.packed ? size : tensor.size(extents_);
        cost += (model_.traffic(whole) / whole + 1) * size * (1 + 128 / run_bytes);
      }
      total += hoists && invariant[pass->output] ? cost : slices * cost;
    }
    return total;
  }

  /// Halves the label that frees the most memory at the fullest pass for the least added cost.
  bool cut(Dims& block, const std::vector<bool>& allowed) const {
    const std::vector<const Tensor*> alive = alive_at_peak(block);
    Labels candidates;
    for (const Tensor* tensor : alive) {
      for (const Axis axis : tensor->axes) {
        const bool can_cut = tensor->packed && allowed[axis.label] && block[axis.label] > 1;
        if (can_cut && std::ranges::count(candidates, axis.label) == 0) candidates.push_back(axis.label);
      }
    }
    if (candidates.empty()) return false;
    const double cost_before = cost(block);
    const double bytes_before = bytes(alive, block);
    const auto price = [&](int label) {
      Dims trial = block;
      trial[label] = halved(block, label);
      const double added = std::max(std::log(cost(trial) / cost_before), 0.0) + 1e-3;
      return added / (std::log(bytes_before / bytes(alive, trial)) + 1e-9);
    };
    std::vector<double> prices;
    for (const int label : candidates) prices.push_back(price(label));
    const int best = candidates[std::ranges::min_element(prices) - prices.begin()];
    block[best] = halved(block, best);
    return true;
  }

 private:
  struct Loops {
    const Pass* pass;
    Labels labels;
    std::vector<int> tensors;
  };

  std::int64_t halved(const Dims& block, int label) const {
    std::int64_t half = ceil_div(block[label], 2);
    if (half > 64) half = round_up(half, 16);  // Slices then start on a vector's boundary.
    int ragged = 0;
    for (int other = 0; other < std::ssize(block); ++other) {
      ragged += static_cast<int>(other != label && extents_[other] % block[other] != 0);
    }
    if (ragged < most_ragged_labels) return half;
    std::int64_t divisor = 1;
    for (std::int64_t factor = 2; factor <= std::min<std::int64_t>(half, 1 << 16); ++factor) {
      if (extents_[label] % factor == 0) divisor = factor;
    }
    return divisor;
  }

  std::vector<const Tensor*> alive_at_peak(const Dims& block) const {
    std::vector<double> live(schedule_.passes.size());
    for (const auto [tensor, first, last] : lifetimes_) {
      const double size = temporary_bytes(schedule_.tensors[tensor], extents_, block);
      for (int pass = first; pass <= last; ++pass) live[pass] += size;
    }
    const auto peak = std::ranges::max_element(live) - live.begin();
    std::vector<const Tensor*> alive;
    for (const auto [tensor, first, last] : lifetimes_) {
      if (first <= peak && peak <= last) alive.push_back(&schedule_.tensors[tensor]);
    }
    return alive;
  }

  double bytes(const std::vector<const Tensor*>& tensors, const Dims& block) const {
    double total = 0;
    for (const Tensor* tensor : tensors) total += temporary_bytes(*tensor, extents_, block);
    return total;
  }

  const Schedule& schedule_;
  const Dims& extents_;
  const CostModel& model_;
  std::vector<Lifetime> lifetimes_;
  std::vector<Loops> passes_;
};

}  // namespace

std::optional<Slicing> find_slicing(const Schedule& schedule, const Dims& extents, const CostModel& model,
                                    const std::vector<bool>& allowed, std::size_t limit,
                                    std::size_t alignment) {
  const Slicer slicer(schedule, extents, model);
  Dims block = extents;
  for (int cuts = 0; map_memory(schedule, extents, block, alignment).bytes > limit; ++cuts) {
    if (cuts == most_cuts || !slicer.cut(block, allowed)) return std::nullopt;
  }
  Schedule hoisted = slicer.hoisted(block);
  if (map_memory(hoisted, extents, block, alignment).bytes > limit)
    return Slicing{schedule, block, slicer.cost(block, false)};
  return Slicing{std::move(hoisted), block, slicer.cost(block)};
}

double sliced_cost(const Schedule& schedule, const Dims& extents, const Dims& block, const CostModel& model) {
  return Slicer(schedule, extents, model).cost(block);
}

}  // namespace tolva::detail::einsum
