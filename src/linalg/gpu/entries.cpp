// Launches of the entry-wise steps: one by one, or on tiny matrices as a chain.

#include <algorithm>
#include <array>
#include <bit>

#include "core/cache.hpp"
#include "core/message.hpp"
#include "linalg/backends.hpp"
#include "linalg/gpu/plan.hpp"

namespace tolva::detail::linalg {
namespace {

constexpr int entry_threads = 256;
/// A chain has few threads, which small blocks spread over the multiprocessors.
constexpr int chain_threads = 64;

static_assert(most_links * sizeof(Entries) <= gpu::portable_argument_bytes);

/// The rare steps for close values would otherwise take so many registers that few threads could run.
int least_blocks(Formula formula, DType type) {
  const bool narrow = type == DType::float32;
  if (formula == Formula::eigh_coupling) return narrow ? 4 : 2;
  if (formula == Formula::svd_coupling || formula == Formula::divide_columns) return narrow ? 3 : 2;
  return formula == Formula::notes ? 2 : 1;
}

gpu::Kernel kernel_for(std::span<const Entries> steps, DType type, bool is_chain) {
  static auto* const cache = new BoundedCache<gpu::Kernel>(256);
  CacheKey key;
  key.add(type, is_chain);
  for (const Entries& step : steps) key.add(step.formula);
  return *cache->get(key, [&] {
    std::string arguments = element_name(type);
    for (const Entries& step : steps) arguments += concat(", Formula{", static_cast<int>(step.formula), "}");
    const std::string signature =
        is_chain ? concat("Chain<", steps.size(), ">, ", chain_threads, ", 1")
                 : concat("Entries, ", entry_threads, ", ", least_blocks(steps[0].formula, type));
    const std::string text =
        concat("#include \"linalg/gpu/chain_kernel.cuh\"\nusing namespace tolva::detail::linalg;\n",
               "TOLVA_KERNEL(matrix_entries, ", signature, ") {\n  ",
               is_chain ? "take_links<" : "write_strips<", arguments, ">(params);\n}\n");
    return std::make_shared<const gpu::Kernel>(gpu::KernelSource{"matrix_entries", text});
  });
}

}  // namespace

Call::Step entries_on_gpu(Entries entries, DType type, int device) {
  entries.strip = std::max(8, entries.count / 16);
  const Index items = entries.batch * ceil_div(entries.rows, entries.strip) * entries.columns;
  const auto blocks = static_cast<unsigned>(std::min<Index>(ceil_div<Index>(items, entry_threads), 1 << 20));
  return [=, kernel = kernel_for({&entries, 1}, type, false)](const Frame& frame) {
    kernel.launch({.grid = {blocks, 1, 1}, .block = {entry_threads, 1, 1}}, frame.bind(entries),
                  {device, frame.context.stream});
  };
}

Call::Step chain_on_gpu(const std::vector<Entries>& links, DType type, int device) {
  const auto lanes = std::bit_ceil<unsigned>(std::ranges::max(links, {}, &Entries::columns).columns);
  const unsigned matrices = chain_threads / lanes;
  const gpu::Launch launch{.grid = {static_cast<unsigned>(ceil_div<Index>(links[0].batch, matrices)), 1, 1},
                           .block = {lanes, matrices, 1}};
  return [=, kernel = kernel_for(links, type, true)](const Frame& frame) {
    std::array<Entries, most_links> bound;
    std::ranges::transform(links, bound.begin(), [&](const Entries& link) { return frame.bind(link); });
    kernel.launch_packed(launch, std::as_bytes(std::span(bound).first(links.size())),
                         {device, frame.context.stream});
  };
}

}  // namespace tolva::detail::linalg
