// GPUs, streams and device memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "tolva/export.hpp"

namespace tolva::detail::cuda {

/// What planning needs to know about a GPU. The defaults describe an H100, for plans made without one.
struct DeviceInfo {
  int index = 0;
  std::string name = "NVIDIA H100";
  int arch = 90;  ///< The compute capability, 10 * major + minor.
  int multiprocessors = 132;
  int threads_per_multiprocessor = 2048;
  int shared_bytes_per_block = 227 * 1024;  ///< The most a kernel can opt in to.
  int shared_bytes_per_multiprocessor = 228 * 1024;
  std::size_t l2_bytes = std::size_t{50} << 20;
  std::size_t memory_bytes = std::size_t{80} << 30;
};

/// Throws an error that says why if there is no driver.
TOLVA_API int device_count();

/// Loads the driver on first use. Throws an error that says why if there is no such device.
TOLVA_API const DeviceInfo& device_info(int index);

/// Where work is queued. Each function that takes one makes the device's primary context current while it
/// runs, and leaves the thread's context as it was.
struct Stream {
  int device = 0;
  void* handle = nullptr;
};

/// Makes a device's primary context current for a scope, as a vendor library needs.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  bool pushed_ = false;
};

/// Stream-ordered memory, aligned to 256 bytes. Throws a MemoryError if there is none.
TOLVA_API void* allocate(std::size_t bytes, Stream stream);
TOLVA_API void release(void* memory, Stream stream) noexcept;

/// Copies between any two of host and device memory, in stream order.
TOLVA_API void copy_bytes(void* target, const void* source, std::size_t bytes, Stream stream);
TOLVA_API void fill_bytes(void* target, std::uint8_t value, std::size_t bytes, Stream stream);
TOLVA_API void synchronize(Stream stream);

/// Whether the stream is recording a CUDA graph, during which nothing may wait for it.
TOLVA_API bool is_capturing(Stream stream);

}  // namespace tolva::detail::cuda
