#include "cuda/timer.hpp"

#include <memory>

#include "cuda/driver.hpp"

namespace tolva::detail::cuda {

double time_on_device(Stream stream, FunctionRef<void()> queue) {
  constexpr std::string_view action = "timing GPU work";
  const DeviceGuard guard(stream.device);
  const Driver& api = driver();
  const auto make_event = [&] {
    void* event = nullptr;
    api.check(api.cuEventCreate(&event, 0), action);
    return std::unique_ptr<void, int (*)(void*)>(event, api.cuEventDestroy_v2);
  };
  const auto start = make_event();
  const auto stop = make_event();
  api.check(api.cuEventRecord(start.get(), stream.handle), action);
  queue();
  api.check(api.cuEventRecord(stop.get(), stream.handle), action);
  api.check(api.cuEventSynchronize(stop.get()), action);
  float milliseconds = 0;
  api.check(api.cuEventElapsedTime(&milliseconds, start.get(), stop.get()), action);
  return milliseconds * 1e-3;
}

}  // namespace tolva::detail::cuda
