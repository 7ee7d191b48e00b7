#include <algorithm>

#include "core/cache.hpp"
#include "core/message.hpp"
#include "linalg/backends.hpp"
#include "linalg/cuda/plan.hpp"

namespace tolva::detail::linalg {
namespace {

constexpr int entry_threads = 256;

struct Prepared {
  GpuPlan plan;
  cuda::Kernel kernel{plan.source};
};

std::shared_ptr<const Prepared> prepare(const Form& form, const cuda::DeviceInfo& device) {
  static auto* const cache = new BoundedCache<Prepared>(256);
  CacheKey key;
  key.add(form.types.input, form.types.output, form.rows, form.columns, form.hermitian, form.vectors,
          form.full, device.index);
  return cache->get(key, [&] {
    auto prepared = std::make_shared<const Prepared>(plan_gpu(form, device));
    if (log_enabled()) {
      const GpuPlan& plan = prepared->plan;
      log_line(concat(plan.source.entry, " for ", form.rows, "x", form.columns, " ", form.types.input, ": ",
                      plan.team, " threads to a matrix, ", plan.matrices, " matrices to a block"));
    }
    return prepared;
  });
}

}  // namespace

void solve_on_gpu(Call& call, const Problem& problem, Types types) {
  const cuda::DeviceInfo& device = cuda::device_info(call.device().index);
  const auto prepared = prepare({types, problem.rows, problem.columns, problem.reading != Reading::general,
                                 problem.left.data != nullptr, problem.full},
                                device);
  const GpuPlan& plan = prepared->plan;
  if (!plan.fits) {
    fail<ValueError>(call.operation(), ": matrices of size ", problem.columns,
                     " are too large for tolva's own ",
                     "kernel on this GPU, and cuSOLVER is missing or cannot serve this call");
  }
  const cuda::Launch launch = plan.launch(problem.batch, device);
  const std::size_t in_flight = std::size_t{launch.grid[0]} * (launch.block[0] / plan.team);
  SolverParams params{problem, plan.arrangement};
  params.arrangement.x_workspace = call.allocate(in_flight * plan.x_bytes);
  params.arrangement.y_workspace = call.allocate(in_flight * plan.y_bytes);
  prepared->kernel.launch(launch, params, call.stream());
}

cuda::KernelSource entries_source(Formula formula, DType type) {
  return {"matrix_entries",
          concat("#include \"linalg/cuda/entries_kernel.cuh\"\nusing namespace tolva::detail::linalg;\n",
                 "TOLVA_KERNEL(matrix_entries, Entries, ", entry_threads, ", 1) {\n  write_strips<",
                 element_name(type), ", Formula{", static_cast<int>(formula), "}>(params);\n}\n")};
}

void write_on_gpu(Entries entries, DType type, cuda::Stream stream) {
  static auto* const cache = new BoundedCache<cuda::Kernel>(64);
  const auto kernel = cache->get(CacheKey().add(entries.formula, type), [&] {
    return std::make_shared<const cuda::Kernel>(entries_source(entries.formula, type));
  });
  entries.strip = std::max(8, entries.count / 16);
  const Index items = entries.batch * ceil_div(entries.rows, entries.strip) * entries.columns;
  const auto blocks = static_cast<unsigned>(std::min<Index>(ceil_div<Index>(items, entry_threads), 1 << 20));
  kernel->launch({.grid = {blocks, 1, 1}, .block = {entry_threads, 1, 1}}, entries, stream);
}

}  // namespace tolva::detail::linalg
