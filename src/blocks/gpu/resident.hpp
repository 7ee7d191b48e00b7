// Constant tables of a plan, which go to the GPU when they are first needed.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <vector>

#include "core/function_ref.hpp"
#include "gpu/device.hpp"

namespace tolva::detail::blocks::on_gpu {

class ResidentBytes {
 public:
  explicit ResidentBytes(std::vector<std::byte> bytes);
  ResidentBytes(const ResidentBytes&) = delete;
  ResidentBytes& operator=(const ResidentBytes&) = delete;
  ~ResidentBytes();

  /// Calls `launch` with their address on the GPU. The first call waits for the stream, unless that is being
  /// captured: the graph then makes a copy of its own each time that it runs.
  void use(gpu::Stream stream, FunctionRef<void(const std::byte*)> launch) const;

 private:
  struct Copy;

  const Copy* upload(gpu::Stream stream) const;

  std::shared_ptr<const std::vector<std::byte>> host_;
  mutable std::atomic<const Copy*> copy_ = nullptr;
};

}  // namespace tolva::detail::blocks::on_gpu
