#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numbers>

#include "core/message.hpp"
#include "core/numeric.hpp"
#include "cpu/amx.hpp"
#include "cpu/parallel.hpp"
#include "einsum/cpu/plans.hpp"

namespace tolva::detail::einsum::on_cpu {
namespace {

/// How many parts the sum should have. Each costs a copy of the result, to write and then to read.
Index parts_wanted(const Step& step, const Axes& axes, int threads) {
  const auto elements = [&](int tensor) {
    return static_cast<double>(volume(axes, memory_order(axes, tensor), &Axis::extent));
  };
  const double results = elements(tensor_out);
  const double smaller = std::min(elements(tensor_a), elements(tensor_b));
  const double larger = std::max(elements(tensor_a), elements(tensor_b));
  // Threads that share out the result instead would each read all of the smaller operand.
  const auto batch = static_cast<double>(volume(
      axes, only(all_axes(axes), [&](int i) { return axes[i].group == Group::batch; }), &Axis::extent));
  // They would also each pack it, which with AMX takes longer than multiplying.
  const double least_ratio = step.input == DType::bfloat16 && cpu::has_amx() ? 4 : 16;
  // Small shares of the result read both operands again and again: about sqrt(threads) times in all.
  const double rereads =
      results <= 128.0 * 128 * threads ? (std::sqrt(threads) - 1) / (std::numbers::sqrt2 - 1) : 1;
  const bool is_tiny = results <= 1024.0 * threads;
  const bool shares = (batch < 4 * threads && results * threads * least_ratio <= smaller * rereads) ||
                      (is_tiny && results * threads * 32 <= larger);
  // Further parts let a fast core take over from a slow or late one.
  constexpr double cycles_per_part = 5e5;
  const double affordable =
      std::min(smaller / (results * 16), least_cycles(step) / cycles_per_part) / threads;
  const double parts = shares && threads > 1 ? threads * std::floor(std::clamp(affordable, 1.0, 4.0)) : 1;
  const double room =
      static_cast<double>(std::min<std::size_t>(step.workspace_limit / 2, std::size_t{2 << 20} * threads));
  const double most = room / (results * item_size(accumulator_type(step.input)) + line_bytes);
  // Fewer parts than threads would leave some idle, where a share of the result keeps all busy.
  return most < threads && !is_tiny ? 1 : static_cast<Index>(std::min(parts, most));
}

class SplitSumPlan final : public StepPlan {
 public:
  SplitSumPlan(const Step& step, Axes axes, Index parts, int threads)
      : axes_(std::move(axes)), bytes_(item_size(step.input)) {
    cut(parts);
    Step part = step;
    Step total = step;
    Index results = 1;
    for (const int axis : memory_order(axes_, tensor_out)) {
      part.free[axis].out = results;
      total.free[axis].a = results;
      results *= axes_[axis].extent;
    }
    part.output = total.input = accumulator_type(step.input);
    part_bytes_ = round_up(results * item_size(part.output), line_bytes);
    threads_ = static_cast<int>(std::min<Index>(threads, parts_));
    part.reads_out = false;
    part.epilogue = nullptr;
    part.workspace_limit = (step.workspace_limit - parts_ * part_bytes_) / threads_ / line_bytes * line_bytes;
    total.workspace_limit = part.workspace_limit;
    total.inputs = 1;
    total.conj_a = false;
    total.summed = {Mode{.extent = parts_, .a = part_bytes_ / item_size(part.output)}};
    factors_ = keep_extras(part, Extra::Role::factor);
    epilogue_arguments_ = keep_extras(total, Extra::Role::epilogue_argument);
    whole_ = plan_part(part, false);
    last_ = axes_[last_axis_].ragged() ? plan_part(part, true) : whole_;
    total_ = plan_whole_sum(total, 1, 1).front();
  }

  bool is_complete() const { return whole_ != nullptr && last_ != nullptr; }

  void run(const StepArguments& arguments) const override {
    auto* const sums = static_cast<std::byte*>(arguments.workspace);
    std::byte* const scratch = sums + parts_ * part_bytes_;
    cpu::parallel_tasks(parts_, threads_, [&](Index index, int thread) {
      Box box;
      walk_.seek(all_, index, box);
      const PerTensor offsets = offsets_of(axes_, box);
      const auto moved = [&](const void* base, int tensor) {
        return static_cast<const std::byte*>(base) + offsets[tensor] * bytes_;
      };
      StepArguments part{.a = moved(arguments.a, tensor_a),
                         .b = moved(arguments.b, tensor_b),
                         .out = sums + index * part_bytes_,
                         .workspace = scratch + thread * scratch_bytes()};
      for (std::size_t i = 0; i < factors_.size(); ++i) {
        part.extra[i] = moved(arguments.extra[factors_[i]], first_extra + factors_[i]);
      }
      (box.size[last_axis_] == axes_[last_axis_].tile ? whole_ : last_)->run(part);
    });
    StepArguments total = arguments;
    total.a = sums;
    total.workspace = scratch;
    for (std::size_t i = 0; i < epilogue_arguments_.size(); ++i)
      total.extra[i] = arguments.extra[epilogue_arguments_[i]];
    total_->run(total);
  }

  std::size_t workspace_bytes() const override {
    return parts_ * part_bytes_ + std::max(threads_ * scratch_bytes(), total_->workspace_bytes());
  }

  std::string describe() const override {
    return concat("sum split in ", parts_, " over ", threads_, threads_ == 1 ? " thread" : " threads",
                  ", each a ", whole_->describe());
  }

 private:
  /// Cuts the outermost summed axes, which leaves runs whole, into at most `parts` boxes.
  void cut(Index parts) {
    for (Axis& axis : axes_) axis.tile = axis.extent;
    Order order = only(all_axes(axes_), [&](int i) { return axes_[i].group == Group::sum; });
    const auto reach = [&](int i) {
      const Index a = std::abs(axes_[i].stride[tensor_a]);
      const Index b = std::abs(axes_[i].stride[tensor_b]);
      const Index stride = a == 0 || b == 0 ? a + b : std::min(a, b);
      // A few parts of an axis that they do not divide would leave threads waiting.
      const bool even =
          parts % axes_[i].extent == 0 || axes_[i].extent % parts == 0 || axes_[i].extent >= 8 * parts;
      return std::tuple(!even, -stride * axes_[i].extent, i);
    };
    std::ranges::sort(order, {}, reach);
    for (const int index : order) {
      Axis& axis = axes_[index];
      last_axis_ = index;
      axis.tile = ceil_div(axis.extent, parts);
      if (axis.tile >= 256) axis.tile = std::min(axis.extent, round_up<Index>(axis.tile, max_words));
      parts /= axis.tiles();
      if (axis.tile > 1 || parts < 2) break;
    }
    walk_ = Walk(axes_, order, &Axis::tile);
    cover(axes_, all_);
    parts_ = walk_.count(all_);
  }

  /// Gives the places that the remaining extras had.
  static std::vector<int> keep_extras(Step& step, Extra::Role role) {
    std::vector<int> kept;
    for (int i = 0; i < std::ssize(step.extras); ++i) {
      if (step.extras[i].role != role) continue;
      step.extras[kept.size()] = step.extras[i];
      for (auto* modes : {&step.free, &step.summed}) {
        for (Mode& mode : *modes) mode.extra[kept.size()] = mode.extra[i];
      }
      kept.push_back(i);
    }
    step.extras.resize(kept.size());
    return kept;
  }

  StepPlanPtr plan_part(Step part, bool last) const {
    for (std::size_t i = 0; i < part.summed.size(); ++i) {
      const Axis& axis = axes_[part.free.size() + i];
      part.summed[i].extent = last && axis.ragged() ? axis.extent % axis.tile : axis.tile;
    }
    std::erase_if(part.summed, [](const Mode& mode) { return mode.extent == 1; });
    const std::vector<StepPlanPtr> plans = plan_whole_sum(part, 1, 1);
    return plans.empty() ? nullptr : plans.front();
  }

  std::size_t scratch_bytes() const { return std::max(whole_->workspace_bytes(), last_->workspace_bytes()); }

  Axes axes_;
  Index bytes_;
  Walk walk_;
  Box all_;
  int last_axis_ = 0;
  Index parts_ = 0;
  Index part_bytes_ = 0;
  int threads_ = 1;
  std::vector<int> factors_;
  std::vector<int> epilogue_arguments_;
  StepPlanPtr whole_;
  StepPlanPtr last_;
  StepPlanPtr total_;
};

}  // namespace

StepPlanPtr plan_split_sum(const Step& step, int threads) {
  if (step.summed.empty()) return nullptr;
  Axes axes = axes_of(step);
  const Index parts = parts_wanted(step, axes, threads);
  if (parts < 2) return nullptr;
  auto plan = std::make_shared<SplitSumPlan>(step, std::move(axes), parts, threads);
  return plan->is_complete() ? plan : nullptr;
}

}  // namespace tolva::detail::einsum::on_cpu
