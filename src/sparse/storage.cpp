#include "sparse/storage.hpp"

#include <algorithm>
#include <cstdlib>
#include <map>
#include <mutex>

#include "core/message.hpp"
#include "core/mutex.hpp"
#include "cpu/memory.hpp"
#include "cuda/device.hpp"
#include "cuda/driver.hpp"

namespace tolva::detail::sparse {
namespace {

// A destructor cannot wait for other streams: they may be gone, or a graph may be being captured.
struct Retired {
  ForkSafeMutex mutex;
  std::map<int, std::vector<void*>> by_device;
};

Retired& retired() {
  static auto* const instance = new Retired;
  return *instance;
}

}  // namespace

void* Storage::take(std::size_t bytes, const Context& context) {
  note_use(context);
  blocks_.reserve(blocks_.size() + 1);
  const std::size_t size = std::max<std::size_t>(bytes, 1);
  void* memory =
      device_.is_cuda() ? cuda::allocate(size, {device_.index, context.stream}) : std::malloc(size);
  if (memory == nullptr) {
    fail<MemoryError>("sparse: cannot allocate ", format_bytes(static_cast<double>(bytes)), " for an index");
  }
  if (!device_.is_cuda()) cpu::advise_huge_pages(memory, size);
  blocks_.push_back(memory);
  bytes_ += bytes;
  return memory;
}

Storage::~Storage() {
  if (blocks_.empty()) return;
  if (!device_.is_cuda()) {
    for (void* block : blocks_) std::free(block);
  } else if (left_default_stream_) {
    Retired& list = retired();
    const std::lock_guard lock(list.mutex);
    std::ranges::copy(blocks_, std::back_inserter(list.by_device[device_.index]));
  } else {
    for (void* block : blocks_) cuda::release(block, {device_.index, nullptr});
  }
}

void release_retired(int device) {
  std::vector<void*> blocks;
  {
    Retired& list = retired();
    const std::lock_guard lock(list.mutex);
    blocks.swap(list.by_device[device]);
  }
  if (blocks.empty()) return;
  const cuda::DeviceGuard guard(device);
  cuda::driver().check(cuda::driver().cuCtxSynchronize(), "waiting for the GPU");
  for (void* block : blocks) cuda::release(block, {device, nullptr});
}

}  // namespace tolva::detail::sparse
