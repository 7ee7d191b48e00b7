#include "cuda/kernel.hpp"

#include <atomic>
#include <utility>

#include "core/message.hpp"
#include "cuda/driver.hpp"
#include "cuda/module.hpp"

namespace tolva::detail::cuda {

struct Kernel::State {
  // A list that only grows, so that a launch takes no lock.
  struct Loaded {
    int device;
    std::shared_ptr<const Module> module;
    Loaded* next;
  };

  KernelSource source;
  std::atomic<Loaded*> first = nullptr;

  explicit State(KernelSource given) : source(std::move(given)) {}

  ~State() {
    for (Loaded* loaded = first; loaded != nullptr;) delete std::exchange(loaded, loaded->next);
  }

  const Module* find(int device) const {
    for (const Loaded* loaded = first; loaded != nullptr; loaded = loaded->next) {
      if (loaded->device == device) return loaded->module.get();
    }
    return nullptr;
  }

  const Module* load(int device) {
    auto module = Module::get(source, device);
    auto* loaded = new Loaded{device, std::move(module), first};
    while (!first.compare_exchange_weak(loaded->next, loaded)) {
    }
    return loaded->module.get();
  }
};

Kernel::Kernel(KernelSource source) : state_(std::make_shared<State>(std::move(source))) {}

const KernelSource& Kernel::source() const { return state_->source; }

void Kernel::launch_with(const Launch& launch, std::span<const void* const> arguments, Stream stream) const {
  const auto& [grid, block, shared_bytes] = launch;
  if (grid[0] == 0 || grid[1] == 0 || grid[2] == 0) return;
  const DeviceGuard guard(stream.device);
  const Module* module = state_->find(stream.device);
  if (module == nullptr) [[unlikely]] {
    if (!is_capturing(stream)) Module::unload_retired(stream.device);
    module = state_->load(stream.device);
  }
  module->keep_if_captured(stream);
  const Driver& api = driver();
  const int result = api.cuLaunchKernel(module->function(shared_bytes), grid[0], grid[1], grid[2], block[0],
                                        block[1], block[2], shared_bytes, stream.handle,
                                        const_cast<void**>(arguments.data()), nullptr);
  if (result != 0) [[unlikely]] {
    api.raise(result, concat("launching kernel ", source().entry, " with grid ",
                             format_dims(Dims(grid.begin(), grid.end())), ", block ",
                             format_dims(Dims(block.begin(), block.end())), " and ", shared_bytes,
                             " bytes of shared memory"));
  }
}

int Kernel::resident_blocks(const Launch& launch, int device) const {
  const DeviceGuard guard(device);
  const Module* module = state_->find(device);
  if (module == nullptr) module = state_->load(device);
  const int threads = static_cast<int>(launch.block[0] * launch.block[1] * launch.block[2]);
  int blocks = 0;
  driver().check(driver().cuOccupancyMaxActiveBlocksPerMultiprocessor(
                     &blocks, module->function(launch.shared_bytes), threads, launch.shared_bytes),
                 "querying a kernel's occupancy");
  return blocks;
}

std::string_view device_type_name(DType type) {
  constexpr std::array names = {"bool",     "int8",   "int16",  "int32",          "int64",
                                "uint8",    "uint16", "uint32", "uint64",         "Half",
                                "BFloat16", "float",  "double", "Complex<float>", "Complex<double>"};
  return names[static_cast<std::size_t>(type)];
}

}  // namespace tolva::detail::cuda
