// Memory that lives as long as a matrix.
#pragma once

#include <atomic>
#include <cstddef>
#include <vector>

#include "tolva/context.hpp"
#include "tolva/tensor.hpp"

namespace tolva::detail::sparse {

class Storage {
 public:
  explicit Storage(Device device) : device_(device) {}
  ~Storage();
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;

  /// Uninitialised memory, never null, ready in the order of the context's stream.
  void* take(std::size_t bytes, const Context& context);
  std::size_t bytes() const { return bytes_; }

  /// To be called before work that reads this memory is queued.
  void note_use(const Context& context) const {
    if (context.stream != nullptr) left_default_stream_.store(true, std::memory_order_relaxed);
  }

 private:
  Device device_;
  std::vector<void*> blocks_;
  std::size_t bytes_ = 0;
  mutable std::atomic<bool> left_default_stream_ = false;
};

/// Waits for the GPU and frees the memory of dead matrices that other streams may have been reading.
void release_retired(int device);

}  // namespace tolva::detail::sparse
