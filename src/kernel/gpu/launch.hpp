// Runs loops on a GPU. Nothing here waits for the device.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "gpu/kernel.hpp"
#include "kernel/pass.hpp"

namespace tolva::detail::kernel {

/// A pass with its kernel, its grid, and all arguments but the addresses.
class GpuPass {
 public:
  GpuPass(const Program& program, const Pass& pass, int device_index);

  /// If there are any, launch() takes their address behind those of the ports.
  std::size_t scratch_bytes() const { return scratch_bytes_; }

  void launch(Addresses addresses, gpu::Stream stream) const;

 private:
  void plan_elements(const Program& program, const Pass& pass, const gpu::DeviceInfo& device);
  void plan_rows(const Program& program, const Pass& pass, const gpu::DeviceInfo& device);

  std::shared_ptr<const gpu::Kernel> kernel_;  ///< Null if no tensor is touched.
  gpu::Launch grid_;
  std::vector<std::uint64_t> layout_;
  std::vector<bool> is_number_;
  bool in_double_;
  std::size_t scratch_bytes_ = 0;
  /// So many launches come before the last. Each gets its number, from 1 on, as the first word.
  int early_sweeps_ = 0;
};

void sum_on_gpu(const SumStage& stage, bool in_double, const std::byte* source, std::byte* target,
                gpu::Stream stream);

}  // namespace tolva::detail::kernel
