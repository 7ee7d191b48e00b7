// A pass on a GPU: the tables of kernel.cuh, and its one launch.
#include "blocks/pass.hpp"

#include <algorithm>
#include <array>
#include <climits>
#include <cstdlib>
#include <memory>
#include <ranges>
#include <span>
#include <utility>

#include "blocks/gpu/resident.hpp"
#include "blocks/gpu/tables.cuh"
#include "core/cancel.hpp"
#include "core/merge_modes.hpp"
#include "core/message.hpp"
#include "core/numeric.hpp"
#include "gpu/kernel.hpp"

namespace tolva::detail::blocks {
namespace on_gpu {
namespace {

/// With fewer rows, columns or terms, most of a tile's arithmetic would be on padding.
constexpr std::int64_t least_tile_lines = 12;
constexpr std::int64_t least_tile_terms = 4;
/// So few elements cannot keep the threads busy one each.
constexpr std::int64_t few_elements = 1024;
constexpr int most_pipeline_bytes = 64 << 10;

enum class Role : std::uint8_t { batch, row, column };
using Roles = std::vector<Role>;

Roles roles_in_matrix_product(const Target& target) {
  Roles roles;
  for (std::size_t axis = 0; axis < target.free.size(); ++axis) {
    const auto lacks = [&](std::int64_t Mode::* factor) {
      return std::ranges::all_of(target.pairs,
                                 [&](const Pair& pair) { return pair.free[axis].*factor == 0; });
    };
    roles.push_back(lacks(&Mode::b) ? Role::row : lacks(&Mode::a) ? Role::column : Role::batch);
  }
  return roles;
}

std::vector<Mode> with_role(const std::vector<Mode>& modes, const Roles& roles, Role role) {
  std::vector<Mode> chosen;
  for (std::size_t axis = 0; axis < modes.size(); ++axis) {
    if (roles[axis] == role) chosen.push_back(modes[axis]);
  }
  return chosen;
}

Method method_for(const Target& target, const Roles& roles, int warp_size) {
  if (target.pairs.empty()) return Method::by_thread;
  const std::int64_t lines = std::min(volume(with_role(target.free, roles, Role::row)),
                                      volume(with_role(target.free, roles, Role::column)));
  if (lines >= least_tile_lines && target.terms() >= least_tile_terms) return Method::tiles;
  const bool has_adjacent_terms = std::ranges::any_of(target.pairs[0].summed, [&](const Mode& mode) {
    return mode.extent >= warp_size && (std::abs(mode.a) == 1 || std::abs(mode.b) == 1);
  });
  const bool fills_warps = target.terms() >= warp_size * std::ssize(target.pairs);
  return fills_warps && (has_adjacent_terms || target.elements() < few_elements) ? Method::by_warp
                                                                                 : Method::by_thread;
}

int checked_count(std::int64_t count) {
  if (count > INT_MAX) fail<MemoryError>("block_product: the product is too large for one launch");
  return static_cast<int>(count);
}

class Tables {
 public:
  Tables(const Pass& pass, int warp_size) : depth_(tile_depth(item_size(pass.dtype))), warp_size_(warp_size) {
    std::vector<std::pair<std::int64_t, const Target*>> targets;
    targets.reserve(pass.targets.size());
    for (const Target& target : pass.targets) targets.emplace_back(target.terms(), &target);
    // The longest jobs start first.
    std::ranges::stable_sort(targets, std::greater(), [](const auto& item) { return item.first; });
    for (const auto& item : targets) add_target(*item.second);
  }

  std::size_t job_count() const { return jobs_.size(); }
  bool has_tiles() const { return std::ranges::count(targets_, Method::tiles, &TargetEntry::method) > 0; }

  /// The tables in the order of Params, and where each begins.
  std::pair<std::vector<std::byte>, std::array<std::size_t, 4>> packed() const {
    const std::array parts = {std::as_bytes(std::span(jobs_)), std::as_bytes(std::span(targets_)),
                              std::as_bytes(std::span(pairs_)), std::as_bytes(std::span(levels_))};
    std::vector<std::byte> bytes;
    std::array<std::size_t, 4> starts{};
    for (std::size_t index = 0; index < parts.size(); ++index) {
      starts[index] = bytes.size();
      bytes.insert(bytes.end(), parts[index].begin(), parts[index].end());
    }
    return {std::move(bytes), starts};
  }

 private:
  Walk add_walk(const std::vector<Mode>& modes, std::int64_t Mode::* array) {
    std::vector<Level> levels;
    for (const Mode& mode : std::views::reverse(modes)) levels.push_back({mode.extent, mode.*array});
    merge_modes(levels, Merging::neighbours, [](const Level& inner, const Level& outer) {
      return inner.stride * inner.extent == outer.stride;
    });
    if (levels.empty()) return {};
    const Walk walk{levels.back().stride, checked_count(std::ssize(levels_)),
                    static_cast<int>(levels.size()) - 1};
    levels_.insert(levels_.end(), levels.begin(), levels.end() - 1);
    return walk;
  }

  void add_target(const Target& target) {
    stop_if_cancelled();
    Roles roles = roles_in_matrix_product(target);
    // With one factor every mode is a row, so it never gets tiles.
    const Method method = method_for(target, roles, warp_size_);
    if (method != Method::tiles) std::ranges::fill(roles, Role::batch);
    const auto walk = [&](const std::vector<Mode>& modes, Role role, std::int64_t Mode::* array) {
      return add_walk(with_role(modes, roles, role), array);
    };
    const auto count = [&](Role role) { return volume(with_role(target.free, roles, role)); };

    const int first_pair = checked_count(std::ssize(pairs_));
    std::int64_t steps = 0;
    for (const Pair& pair : target.pairs) {
      const auto factor = [&](std::int64_t offset, Role lines, std::int64_t Mode::* array) {
        return FactorEntry{offset, walk(pair.free, Role::batch, array), walk(pair.free, lines, array),
                           add_walk(pair.summed, array)};
      };
      pairs_.push_back(
          {factor(pair.a, Role::row, &Mode::a), factor(pair.b, Role::column, &Mode::b), volume(pair.summed)});
      steps += ceil_div(volume(pair.summed), depth_);
    }
    targets_.push_back({target.offset, walk(target.free, Role::batch, &Mode::out),
                        walk(target.free, Role::row, &Mode::out), walk(target.free, Role::column, &Mode::out),
                        count(Role::batch), count(Role::row), count(Role::column), first_pair,
                        static_cast<int>(target.pairs.size()), checked_count(steps), method,
                        target.is_partial});

    const int elements_per_job = method == Method::tiles       ? 1
                                 : method == Method::by_thread ? block_threads * elements_per_thread
                                                               : block_threads / warp_size_;
    const std::int64_t jobs = ceil_div(count(Role::batch), elements_per_job) *
                              ceil_div(count(Role::row), tile_side) *
                              ceil_div(count(Role::column), tile_side);
    checked_count(std::ssize(jobs_) + jobs);
    for (int index = 0; index < jobs; ++index)
      jobs_.push_back({static_cast<int>(targets_.size()) - 1, index});
  }

  int depth_;
  int warp_size_;
  std::vector<Job> jobs_;
  std::vector<TargetEntry> targets_;
  std::vector<PairEntry> pairs_;
  std::vector<Level> levels_;
};

gpu::KernelSource source_of(DType dtype, int stages, const gpu::DeviceInfo& device) {
  const bool on_tensor_cores = stages > 0 && real_type(dtype) == DType::float64 && device.has_tensor_cores &&
                               device.float64_rate == gpu::Float64Rate::full;
  const std::string entry = stages > 0 ? "einsum_block_tiles" : "einsum_block_elements";
  return {entry,
          concat("#include \"blocks/gpu/kernel.cuh\"\nusing namespace tolva::detail::blocks::on_gpu;\n",
                 "TOLVA_KERNEL(", entry, ", Params, block_threads, 1) {\n  run_job<",
                 gpu::device_type_name(dtype), ", ", stages, ", ", on_tensor_cores ? "true" : "false",
                 ">(params);\n}\n")};
}

}  // namespace
}  // namespace on_gpu

PassPlan plan_gpu_pass(const Pass& pass, int device) {
  using namespace on_gpu;
  const gpu::DeviceInfo& info = gpu::device_info(device);
  const Tables tables(pass, info.warp_size);
  const int stage_bytes = 2 * tile_side * tile_pitch(item_size(pass.dtype)) * item_size(pass.dtype);
  const int room = std::min(most_pipeline_bytes, info.shared_bytes_per_block);
  const int stages = tables.has_tiles() ? std::clamp(room / stage_bytes, 2, 3) : 0;
  const gpu::Kernel kernel(source_of(pass.dtype, stages, info));
  const gpu::Launch launch{{static_cast<unsigned>(tables.job_count()), 1, 1},
                           {block_threads, 1, 1},
                           static_cast<unsigned>(stages * stage_bytes)};
  auto packed = tables.packed();
  const auto resident = std::make_shared<const ResidentBytes>(std::move(packed.first));
  return {.run = [=, starts = packed.second, has_b = pass.inputs == 2, conj_a = pass.conj_a,
                  conj_b = pass.conj_b](const PassArguments& arguments) {
    const gpu::Stream stream{device, arguments.stream};
    resident->use(stream, [&](const std::byte* memory) {
      const Params params{reinterpret_cast<const Job*>(memory + starts[0]),
                          reinterpret_cast<const TargetEntry*>(memory + starts[1]),
                          reinterpret_cast<const PairEntry*>(memory + starts[2]),
                          reinterpret_cast<const Level*>(memory + starts[3]),
                          arguments.a,
                          has_b ? arguments.b : nullptr,
                          arguments.result,
                          arguments.partials,
                          conj_a,
                          conj_b};
      kernel.launch(launch, params, stream);
    });
  }};
}

}  // namespace tolva::detail::blocks
