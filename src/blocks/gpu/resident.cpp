#include "blocks/gpu/resident.hpp"

#include <utility>

#include "core/held_bytes.hpp"
#include "gpu/graph.hpp"
#include "gpu/workspace.hpp"
#include "sparse/storage.hpp"

namespace tolva::detail::blocks::on_gpu {

struct ResidentBytes::Copy {
  explicit Copy(int device) : storage(Device::cuda(device), no_allocator) {}

  sparse::Allocator no_allocator;
  sparse::Storage storage;
  std::byte* address = nullptr;
};

ResidentBytes::ResidentBytes(std::vector<std::byte> bytes)
    : host_(std::make_shared<const std::vector<std::byte>>(std::move(bytes))) {
  count_as_held(*host_);
}

ResidentBytes::~ResidentBytes() { delete copy_.load(); }

void ResidentBytes::use(gpu::Stream stream, FunctionRef<void(const std::byte*)> launch) const {
  const Context context{.stream = stream.handle};
  const Copy* copy = copy_;
  if (copy == nullptr && gpu::is_capturing(stream)) {
    const Workspace passing("block_product", host_->size(), Device::cuda(stream.device), context);
    gpu::share_with_graph(stream, host_);
    gpu::copy_bytes(passing.data(), host_->data(), host_->size(), stream);
    return launch(passing.data());
  }
  if (copy == nullptr) copy = upload(stream);
  copy->storage.note_use(context);
  launch(copy->address);
}

const ResidentBytes::Copy* ResidentBytes::upload(gpu::Stream stream) const {
  sparse::release_retired(stream.device);
  auto made = std::make_unique<Copy>(stream.device);
  made->address = static_cast<std::byte*>(made->storage.take(host_->size(), {.stream = stream.handle}));
  gpu::copy_bytes(made->address, host_->data(), host_->size(), stream);
  gpu::synchronize(stream);  // Any stream may read them from now on.
  const Copy* earlier = nullptr;
  return copy_.compare_exchange_strong(earlier, made.get()) ? made.release() : earlier;
}

}  // namespace tolva::detail::blocks::on_gpu
