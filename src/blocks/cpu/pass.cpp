// A pass on a CPU. A task owns a piece of one target, and takes it through einsum's kernels pair by pair.
#include "blocks/pass.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <map>
#include <memory>
#include <span>
#include <utility>

#include "core/cancel.hpp"
#include "core/held_bytes.hpp"
#include "core/merge_modes.hpp"
#include "core/numeric.hpp"
#include "cpu/parallel.hpp"
#include "einsum/cpu/axes.hpp"
#include "einsum/step_cache.hpp"

namespace tolva::detail::blocks {
namespace {

// Rough costs, which only balance the threads.
constexpr double cycles_per_pair = 150;
constexpr double cycles_per_result_byte = 0.1;
constexpr double cycles_per_term_byte = 0.01;
constexpr double least_task_cycles = 8000;
constexpr int tasks_per_thread = 4;
/// Pieces begin at multiples of this, so that they keep whole vectors and register tiles.
constexpr std::int64_t piece_grain = 16;
constexpr std::size_t least_kernel_bytes = 1024;

double cycles_of(const Target& target, int bytes) {
  const auto pairs = static_cast<double>(std::max<std::size_t>(target.pairs.size(), 1));
  return pairs * (cycles_per_pair + static_cast<double>(target.elements()) * bytes * cycles_per_result_byte) +
         target.multiply_adds() * bytes * cycles_per_term_byte;
}

/// The lengths along each free mode that give at least `count` pieces, as near to cubes as may be.
Dims piece_shape(const Target& target, double count) {
  Dims shape;
  for (const Mode& mode : target.free) shape.push_back(mode.extent);
  for (double pieces = 1; pieces < count && !shape.empty();) {
    const auto longest = std::ranges::max_element(shape);
    if (*longest <= 2 * piece_grain) break;
    *longest = round_up(ceil_div<std::int64_t>(*longest, 2), piece_grain);
    pieces *= 2;
  }
  return shape;
}

void merge(std::vector<Mode>& modes) {
  std::ranges::reverse(modes);
  merge_modes(modes, Merging::any_pair, [](const Mode& inner, const Mode& outer) {
    return strides_continue(inner.extent, std::array{inner.a, inner.b, inner.out},
                            std::array{outer.a, outer.b, outer.out});
  });
  std::ranges::reverse(modes);
}

void clear(std::byte* start, std::span<const Mode> modes, std::int64_t bytes) {
  if (modes.empty() || (modes.size() == 1 && modes[0].out == 1)) {
    std::memset(start, 0, (modes.empty() ? 1 : modes[0].extent) * bytes);
    return;
  }
  for (std::int64_t index = 0; index < modes[0].extent; ++index)
    clear(start + index * modes[0].out * bytes, modes.subspan(1), bytes);
}

class CpuPass {
 public:
  CpuPass(const Pass& pass, int threads) : bytes_(item_size(pass.dtype)) {
    std::vector<std::pair<double, const Target*>> targets;
    double cycles = 0;
    for (const Target& target : pass.targets) {
      targets.emplace_back(cycles_of(target, bytes_), &target);
      cycles += targets.back().first;
    }
    threads_ = einsum::on_cpu::useful_threads(threads, cycles);
    const double most_cycles = threads_ == 1 ? cycles : cycles / (threads_ * tasks_per_thread);
    // The longest go first, so that the threads end together.
    if (threads_ > 1)
      std::ranges::stable_sort(targets, std::greater(), [](const auto& item) { return item.first; });

    Steps steps;
    double task_cycles = least_task_cycles;
    for (const auto& [own_cycles, target] : targets) {
      stop_if_cancelled();
      const Dims shape = piece_shape(*target, own_cycles / most_cycles);
      Dims corner(shape.size());
      do {
        if (task_cycles >= least_task_cycles) {
          task_starts_.push_back(pieces_.size());
          task_cycles = 0;
        }
        task_cycles += own_cycles;
        add_piece(pass, *target, corner, shape, steps);
      } while (move_to_next_piece(*target, shape, corner));
    }
    task_starts_.push_back(pieces_.size());
    plan_kernels(steps.list, threads);
    count_as_held(pieces_, task_starts_, kernels_);
    for (const Piece& piece : pieces_) count_as_held(piece.products);
  }

  std::size_t workspace_bytes() const { return scratch_bytes_ * threads_; }

  void run(const PassArguments& arguments) const {
    cpu::parallel_tasks(std::ssize(task_starts_) - 1, threads_, [&](std::int64_t task, int thread) {
      for (std::size_t index = task_starts_[task]; index < task_starts_[task + 1]; ++index)
        write(pieces_[index], arguments,
              static_cast<std::byte*>(arguments.workspace) + thread * scratch_bytes_);
    });
  }

 private:
  /// Offsets are in bytes, here and in a Piece.
  struct Product {
    std::int64_t a;
    std::int64_t b;
    /// How often the sum repeats itself along modes that both factors are broadcast along.
    double repeats;
    std::size_t kernel;
  };
  struct Piece {
    std::int64_t offset;
    bool is_partial;
    std::vector<Product> products;
    /// Only if there are no products.
    std::vector<Mode> cleared;
  };
  /// Pairs of one shape share a kernel.
  struct Steps {
    std::map<Dims, std::size_t> numbers;
    std::vector<einsum::Step> list;

    std::size_t number_of(einsum::Step step) {
      Dims key = {step.reads_out ? 1 : 0, std::ssize(step.free)};
      for (const std::vector<Mode>* modes : {&step.free, &step.summed}) {
        for (const Mode& mode : *modes) key.insert(key.end(), {mode.extent, mode.a, mode.b, mode.out});
      }
      const auto [found, is_new] = numbers.emplace(std::move(key), list.size());
      if (is_new) list.push_back(std::move(step));
      return found->second;
    }
  };

  static bool move_to_next_piece(const Target& target, const Dims& shape, Dims& corner) {
    for (std::size_t axis = shape.size(); axis-- > 0;) {
      corner[axis] += shape[axis];
      if (corner[axis] < target.free[axis].extent) return true;
      corner[axis] = 0;
    }
    return false;
  }

  void add_piece(const Pass& pass, const Target& target, const Dims& corner, const Dims& shape,
                 Steps& steps) {
    // Gives the offsets of the corner, as the strides of a Mode.
    const auto narrow = [&](std::vector<Mode>& modes) {
      Mode start;
      for (std::size_t axis = 0; axis < modes.size(); ++axis) {
        modes[axis].extent = std::min(shape[axis], modes[axis].extent - corner[axis]);
        for (const auto member : {&Mode::a, &Mode::b, &Mode::out})
          start.*member += corner[axis] * modes[axis].*member;
      }
      merge(modes);
      return start;
    };
    std::vector<Mode> own = target.free;
    Piece& piece = pieces_.emplace_back(Piece{(target.offset + narrow(own).out) * bytes_, target.is_partial});
    if (target.pairs.empty()) piece.cleared = std::move(own);
    for (const Pair& pair : target.pairs) {
      einsum::Step step{.inputs = pass.inputs,
                        .free = pair.free,
                        .summed = pair.summed,
                        .input = pass.dtype,
                        .output = pass.dtype,
                        .conj_a = pass.conj_a,
                        .conj_b = pass.conj_b,
                        .reads_out = !piece.products.empty()};
      const Mode start = narrow(step.free);
      double repeats = 1;
      for (Mode& mode : step.summed) {
        if (mode.a == 0 && mode.b == 0) repeats *= static_cast<double>(std::exchange(mode.extent, 1));
      }
      merge(step.summed);
      piece.products.push_back({(pair.a + start.a) * bytes_, (pair.b + start.b) * bytes_, repeats,
                                steps.number_of(std::move(step))});
    }
  }

  void plan_kernels(const std::vector<einsum::Step>& steps, int threads) {
    kernels_.resize(steps.size());
    // The tables count toward this plan's weight, whichever thread makes them.
    std::atomic<std::size_t> weight = 0;
    cpu::parallel_tasks(std::ssize(steps), threads, [&](std::int64_t index, int /*thread*/) {
      const std::size_t before = held_bytes;
      kernels_[index] = einsum::find_step_plan(steps[index], {}, false);
      weight += std::max(std::exchange(held_bytes, before) - before, least_kernel_bytes);
    });
    held_bytes += weight;
    for (const einsum::StepPlanPtr& kernel : kernels_)
      scratch_bytes_ =
          std::max(scratch_bytes_, round_up(kernel->workspace_bytes(), einsum::Machine().alignment()));
  }

  void write(const Piece& piece, const PassArguments& arguments, std::byte* scratch) const {
    std::byte* const out =
        static_cast<std::byte*>(piece.is_partial ? arguments.partials : arguments.result) + piece.offset;
    if (piece.products.empty()) clear(out, piece.cleared, bytes_);
    einsum::StepArguments step{.out = out, .workspace = scratch};
    for (const Product& product : piece.products) {
      stop_if_cancelled();
      step.a = static_cast<const std::byte*>(arguments.a) + product.a;
      step.b = static_cast<const std::byte*>(arguments.b) + product.b;
      step.alpha = product.repeats;
      kernels_[product.kernel]->run(step);
      step.beta = 1;
    }
  }

  int bytes_;
  int threads_ = 1;
  std::size_t scratch_bytes_ = 0;
  std::vector<einsum::StepPlanPtr> kernels_;
  std::vector<Piece> pieces_;
  /// The first piece of each task, and then their number.
  std::vector<std::size_t> task_starts_;
};

}  // namespace

PassPlan plan_cpu_pass(const Pass& pass, int threads) {
  const auto plan = std::make_shared<const CpuPass>(pass, threads);
  return {plan->workspace_bytes(), [plan](const PassArguments& arguments) { plan->run(arguments); }};
}

}  // namespace tolva::detail::blocks
