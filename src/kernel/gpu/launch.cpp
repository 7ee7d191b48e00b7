#include "kernel/gpu/launch.hpp"

#include <algorithm>
#include <bit>

#include "core/function_ref.hpp"
#include "core/message.hpp"
#include "kernel/gpu/printer.hpp"
#include "kernel/gpu/row_printer.hpp"

namespace tolva::detail::kernel {
namespace {

constexpr std::size_t cached_kernels = 1024;
constexpr int max_block = 128;
constexpr std::int64_t least_piece = 1 << 14;

std::shared_ptr<const gpu::Kernel> cached_kernel(const CacheKey& key,
                                                 FunctionRef<gpu::KernelSource()> print) {
  static auto* const cache = new BoundedCache<gpu::Kernel>(cached_kernels);
  return cache->get(key, [&] { return std::make_shared<const gpu::Kernel>(print()); });
}

gpu::Launch cover(std::int64_t threads, int block) {
  return {{static_cast<unsigned>(ceil_div(threads, block)), 1, 1}, {static_cast<unsigned>(block), 1, 1}};
}

/// The two words of a Divider in gpu/position.cuh.
void add_divider(std::vector<std::uint64_t>& words, std::uint64_t extent) {
  const std::uint64_t shift = std::bit_width(extent - 1);
  const std::uint64_t magic = shift > 31 ? 0 : (((std::uint64_t{1} << shift) - extent) << 32) / extent + 1;
  words.insert(words.end(), {extent, shift << 32 | magic});
}

void add_strides(std::vector<std::uint64_t>& words, const Pass& pass, const std::vector<int>& layouts) {
  for (const int port : layouts) {
    words.push_back(pass.operands[port].time_stride);
    words.insert(words.end(), pass.operands[port].strides.begin(), pass.operands[port].strides.end());
  }
}

/// The struct Arguments of gpu/position.cuh, whose size depends on the variant, up to its word for each port.
std::vector<std::uint64_t> pack_layout(const Pass& pass, const Variant& variant, std::int64_t threads) {
  const auto word = [](std::int64_t value) { return static_cast<std::uint64_t>(value); };
  const std::int64_t inner = pass.extents.back();
  std::vector<std::uint64_t> words = {word(pass.steps), word(threads), word(inner),
                                      word(pass.fold / variant.lanes)};
  for (int mode = 0; mode < variant.rank; ++mode) {
    add_divider(words, mode + 1 < variant.rank ? pass.extents[mode] : ceil_div(inner, variant.lanes));
  }
  add_strides(words, pass, variant.layouts);
  return words;
}

}  // namespace

GpuPass::GpuPass(const Program& program, const Pass& pass, int device_index) : in_double_(pass.in_double) {
  for (const Port& port : program.schedule.loop.ports) is_number_.push_back(port.role == Role::scalar);
  if (program.schedule.loop.has_rows()) {
    plan_rows(program, pass, gpu::device_info(device_index));
  } else {
    plan_elements(program, pass, gpu::device_info(device_index));
  }
}

void GpuPass::plan_rows(const Program& program, const Pass& pass, const gpu::DeviceInfo& device) {
  const RowVariant variant = choose_row_variant(program.schedule, pass);
  if (variant.layouts.empty()) return;
  const std::int64_t length = pass.extents.back();
  const std::int64_t rows = pass.elements() / length;
  const std::int64_t line = pass.row_group > 0 ? pass.extents.end()[-2] : rows;
  const std::int64_t tiles_of_line = ceil_div(line, variant.block / variant.team);
  const std::int64_t unit = std::int64_t{variant.team} * variant.lanes;
  const std::int64_t piece =
      round_up(pass.in_pieces ? std::max(least_piece, ceil_div(length, variant.block)) : length, unit);
  const std::int64_t pieces = ceil_div(length, piece);
  const std::int64_t tiles = rows / line * tiles_of_line * pieces;
  // Blocks that need scratch memory take turns at the tiles.
  const std::int64_t blocks = std::min<std::int64_t>(
      tiles, variant.scratch_rows > 0 ? std::int64_t{4} * device.multiprocessors : INT32_MAX);
  const std::int64_t held = blocks * (variant.block / variant.team) * piece * variant.scratch_rows;
  std::int64_t parts = 0;
  if (pass.in_pieces) {
    const Graph& graph = program.schedule.loop.graph;
    early_sweeps_ = std::ranges::max(find_levels(graph));
    // Never none, since the kernel has a word for their address.
    parts = 1;
    for (Id id = 0; id < graph.size(); ++id) parts += is_reduction(graph[id].op) ? tiles : 0;
  }
  scratch_bytes_ = (held + parts) * item_size(pass.compute_type());
  if (scratch_bytes_ > 0) is_number_.push_back(false);

  // The struct RowArguments of gpu/row_position.cuh, up to its word for each port.
  for (const std::int64_t word :
       {std::int64_t{0}, pass.steps, length, line, tiles_of_line, tiles, piece, pieces, held})
    layout_.push_back(word);
  layout_.insert(layout_.end(), pass.extents.begin(), pass.extents.end() - 1);
  add_strides(layout_, pass, variant.layouts);

  CacheKey key;
  variant.add_to(key.add(program.serial));
  kernel_ = cached_kernel(key, [&] {
    return gpu::KernelSource{"tolva_rows", print_row_kernel(program.schedule, variant), {"--fmad=false"}};
  });
  grid_ = cover(blocks * variant.block, variant.block);
}

void GpuPass::plan_elements(const Program& program, const Pass& pass, const gpu::DeviceInfo& device) {
  const Variant variant = choose_variant(program.schedule, pass, device);
  if (variant.layouts.empty()) return;
  const std::int64_t inner = pass.extents.back();
  const std::int64_t threads = pass.elements() / inner * ceil_div(inner, variant.lanes);
  layout_ = pack_layout(pass, variant, threads);

  CacheKey key;
  variant.add_to(key.add(program.serial));
  // Without contraction a replayed step rounds exactly as it did in the forward pass, and as on the CPU.
  kernel_ = cached_kernel(key, [&] {
    return gpu::KernelSource{"tolva_loop", print_kernel(program.schedule, variant), {"--fmad=false"}};
  });
  int block = max_block;
  while (block > device.warp_size && threads < std::int64_t{block} * device.multiprocessors * 4) block /= 2;
  grid_ = cover(threads, block);
}

void GpuPass::launch(Addresses addresses, gpu::Stream stream) const {
  if (!kernel_) return;
  std::vector<std::uint64_t> words(layout_.size() + addresses.size());
  auto word = std::ranges::copy(layout_, words.begin()).out;
  for (std::size_t port = 0; port < addresses.size(); ++port, ++word) {
    if (!is_number_[port]) {
      *word = std::bit_cast<std::uintptr_t>(addresses[port]);
    } else if (const double number = number_at(addresses[port]); in_double_) {
      *word = std::bit_cast<std::uint64_t>(number);
    } else {
      *word = std::bit_cast<std::uint32_t>(static_cast<float>(number));
    }
  }
  for (int sweep = 1; sweep <= early_sweeps_; ++sweep) {
    words[0] = sweep;
    kernel_->launch_packed(grid_, std::as_bytes(std::span(words)), stream);
  }
  words[0] = layout_[0];
  kernel_->launch_packed(grid_, std::as_bytes(std::span(words)), stream);
}

void sum_on_gpu(const SumStage& stage, bool in_double, const std::byte* source, std::byte* target,
                gpu::Stream stream) {
  struct Arguments {
    const std::byte* source;
    std::byte* target;
    SumStage stage;
  };
  const auto kernel = cached_kernel(CacheKey().add(in_double), [&] {
    return gpu::KernelSource{"tolva_sum", concat("using Real = ", in_double ? "double" : "float",
                                                 ";\n#include \"kernel/gpu/sum.cuh\"\n")};
  });
  kernel->launch(cover(stage.groups * stage.width, max_block), Arguments{source, target, stage}, stream);
}

}  // namespace tolva::detail::kernel
