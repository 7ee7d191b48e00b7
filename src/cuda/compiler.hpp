// From kernel source to code that the driver loads, through NVRTC and the disk cache.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "cuda/embedded_headers.hpp"
#include "cuda/kernel.hpp"

namespace tolva::detail::cuda {

/// A source, which must outlive this, with all else that decides its code.
class Compilation {
 public:
  /// Finds NVRTC and the headers, so call it with no lock held. `arch` is as in DeviceInfo.
  Compilation(const KernelSource& source, int arch);

  /// A cubin, or PTX for a GPU that is newer than NVRTC. Throws a RuntimeError with the compiler's messages.
  std::string image() const;

 private:
  std::string compile() const;

  const KernelSource& source_;
  std::vector<EmbeddedHeader> headers_;
  std::vector<std::string> options_;
  bool as_ptx_ = false;
};

/// The major number of NVRTC's CUDA release.
int compiler_release();

/// How often this process has run NVRTC.
TOLVA_API std::int64_t compile_count();

}  // namespace tolva::detail::cuda
