#include <utility>

#include "core/cache.hpp"
#include "core/message.hpp"
#include "linalg/backends.hpp"
#include "linalg/gpu/plan.hpp"

namespace tolva::detail::linalg {
namespace {

struct Prepared {
  GpuPlan plan;
  gpu::Kernel kernel{plan.source};
};

std::shared_ptr<const Prepared> prepare(const Form& form, const gpu::DeviceInfo& device) {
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
  const gpu::DeviceInfo& device = gpu::device_info(call.device().index);
  const auto prepared = prepare({types, problem.rows, problem.columns, problem.reading != Reading::general,
                                 problem.left.data != nullptr, problem.full},
                                device);
  const GpuPlan& plan = prepared->plan;
  if (!plan.fits) {
    // This is said at the launch, since cuSOLVER may serve that.
    return call.record([operation = call.operation(), size = problem.columns](const Frame& /*frame*/) {
      fail<ValueError>(operation, ": matrices of size ", size, " are too large for tolva's own ",
                       "kernel on this GPU, and cuSOLVER is missing or cannot serve this call");
    });
  }
  const gpu::Launch launch = plan.launch(problem.batch, device);
  const std::size_t in_flight = std::size_t{launch.grid[0]} * (launch.block[0] / plan.team);
  if (plan.x_bytes + plan.y_bytes == 0 && std::cmp_less(in_flight, problem.batch)) {
    fail<ValueError>(call.operation(), ": a batch of ", problem.batch,
                     " matrices is too large for one launch");
  }
  SolverParams params{problem, plan.arrangement};
  params.arrangement.x_workspace = call.allocate(in_flight * plan.x_bytes);
  params.arrangement.y_workspace = call.allocate(in_flight * plan.y_bytes);
  call.record([prepared, launch, params, index = device.index](const Frame& frame) {
    SolverParams bound{frame.bind(params.problem), params.arrangement};
    bound.arrangement.x_workspace = frame.bind(params.arrangement.x_workspace);
    bound.arrangement.y_workspace = frame.bind(params.arrangement.y_workspace);
    prepared->kernel.launch(launch, bound, {index, frame.context.stream});
  });
}

}  // namespace tolva::detail::linalg
