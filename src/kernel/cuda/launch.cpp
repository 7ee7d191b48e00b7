#include "kernel/cuda/launch.hpp"

#include <bit>

#include "core/function_ref.hpp"
#include "core/message.hpp"
#include "cuda/kernel.hpp"
#include "kernel/cuda/printer.hpp"

namespace tolva::detail::kernel {
namespace {

constexpr std::size_t cached_kernels = 1024;
constexpr std::size_t max_argument_bytes = 32764;
constexpr int max_block = 128;

std::shared_ptr<const cuda::Kernel> cached_kernel(const CacheKey& key,
                                                  FunctionRef<cuda::KernelSource()> print) {
  static auto* const cache = new BoundedCache<cuda::Kernel>(cached_kernels);
  return cache->get(key, [&] { return std::make_shared<const cuda::Kernel>(print()); });
}

cuda::Launch cover(std::int64_t threads, int block) {
  return {{static_cast<unsigned>(ceil_div(threads, block)), 1, 1}, {static_cast<unsigned>(block), 1, 1}};
}

/// The two words of a Divider in cuda/position.cuh.
void add_divider(std::vector<std::uint64_t>& words, std::uint64_t extent) {
  const std::uint64_t shift = std::bit_width(extent - 1);
  const std::uint64_t magic = shift > 31 ? 0 : (((std::uint64_t{1} << shift) - extent) << 32) / extent + 1;
  words.insert(words.end(), {extent, shift << 32 | magic});
}

/// The struct Arguments of cuda/position.cuh, whose size depends on the variant.
std::vector<std::uint64_t> pack_arguments(const Loop& loop, const Pass& pass, const Variant& variant,
                                          std::int64_t threads) {
  const auto word = [](std::int64_t value) { return static_cast<std::uint64_t>(value); };
  const std::int64_t inner = pass.extents.back();
  std::vector<std::uint64_t> words = {word(pass.steps), word(threads), word(inner),
                                      word(pass.fold / variant.lanes)};
  for (int mode = 0; mode < variant.rank; ++mode) {
    add_divider(words, mode + 1 < variant.rank ? pass.extents[mode] : ceil_div(inner, variant.lanes));
  }
  for (const int port : variant.layouts) {
    words.push_back(pass.operands[port].time_stride);
    words.insert(words.end(), pass.operands[port].strides.begin(), pass.operands[port].strides.end());
  }
  for (std::size_t port = 0; port < loop.ports.size(); ++port) {
    const Operand& operand = pass.operands[port];
    if (loop.ports[port].role != Role::scalar) {
      words.push_back(reinterpret_cast<std::uintptr_t>(operand.data));
    } else {
      words.push_back(pass.in_double ? std::bit_cast<std::uint64_t>(operand.scalar)
                                     : std::bit_cast<std::uint32_t>(static_cast<float>(operand.scalar)));
    }
  }
  return words;
}

}  // namespace

void run_on_cuda(const Program& program, const Pass& pass, cuda::Stream stream) {
  const cuda::DeviceInfo& device = cuda::device_info(stream.device);
  const Variant variant = choose_variant(program.schedule, pass, device);
  if (variant.layouts.empty()) return;
  const std::int64_t inner = pass.extents.back();
  const std::int64_t threads = pass.elements() / inner * ceil_div(inner, variant.lanes);
  const std::vector<std::uint64_t> words = pack_arguments(program.schedule.loop, pass, variant, threads);
  if (words.size() * sizeof(std::uint64_t) > max_argument_bytes) {
    fail<ValueError>("kernel: a launch takes ", max_argument_bytes, " bytes of arguments but ",
                     pass.operands.size(), " operands need ", words.size() * sizeof(std::uint64_t));
  }

  CacheKey key;
  variant.add_to(key.add(program.serial));
  // Without contraction a replayed step rounds exactly as it did in the forward pass, and as on the CPU.
  const auto kernel = cached_kernel(key, [&] {
    return cuda::KernelSource{"tolva_loop", print_kernel(program.schedule, variant), {"--fmad=false"}};
  });
  int block = max_block;
  while (block > 32 && threads < std::int64_t{block} * device.multiprocessors * 4) block /= 2;
  const std::array<const void*, 1> arguments = {words.data()};
  kernel->launch_with(cover(threads, block), arguments, stream);
}

void sum_on_cuda(const SumStage& stage, bool in_double, const std::byte* source, std::byte* target,
                 cuda::Stream stream) {
  struct Arguments {
    const std::byte* source;
    std::byte* target;
    SumStage stage;
  };
  const auto kernel = cached_kernel(CacheKey().add(in_double), [&] {
    return cuda::KernelSource{"tolva_sum", concat("using Real = ", in_double ? "double" : "float",
                                                  ";\n#include \"kernel/cuda/sum.cuh\"\n")};
  });
  kernel->launch(cover(stage.groups * stage.width, max_block), Arguments{source, target, stage}, stream);
}

}  // namespace tolva::detail::kernel
