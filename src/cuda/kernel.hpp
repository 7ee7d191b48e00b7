// Kernels compiled at run time.
#pragma once

#include <array>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "cuda/device.hpp"
#include "tolva/dtype.hpp"

namespace tolva::detail::cuda {

struct Launch {
  std::array<unsigned, 3> grid{1, 1, 1};
  std::array<unsigned, 3> block{1, 1, 1};
  unsigned shared_bytes = 0;  ///< Dynamic shared memory. More than 48 KiB is opted in to as needed.
};

struct KernelSource {
  /// The `extern "C"` function to launch.
  std::string entry;
  /// CUDA C++. It may include any .cuh file under src/ by its path there, such as "cuda/device/prelude.cuh".
  std::string text;
  /// Further options for NVRTC.
  std::vector<std::string> options;
  /// Whether the text includes toolkit headers such as cuda_fp16.h.
  bool needs_toolkit_headers = false;
};

/// A cheap handle, safe to copy and to use from many threads. Making one needs no GPU. The first launch on a
/// device takes the code from the process's cache, the disk cache or NVRTC; equal sources compile once.
class TOLVA_API Kernel {
 public:
  explicit Kernel(KernelSource source);

  const KernelSource& source() const;

  /// Launches a kernel defined with TOLVA_KERNEL, whose one argument is the struct `params`.
  template <class Params>
    requires std::is_trivially_copyable_v<Params> && (sizeof(Params) <= 4096)
  void launch(const Launch& launch, const Params& params, Stream stream) const {
    const std::array<const void*, 1> arguments = {&params};
    launch_with(launch, arguments, stream);
  }

  /// Launches with a pointer to the value of each argument. An empty grid launches nothing.
  void launch_with(const Launch& launch, std::span<const void* const> arguments, Stream stream) const;

  /// How many blocks of this launch fit on one multiprocessor. Compiles the kernel if need be.
  int resident_blocks(const Launch& launch, int device) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// The type's name in the device prelude, such as "Half" or "Complex<float>".
std::string_view device_type_name(DType type);

}  // namespace tolva::detail::cuda
