// Host memory for temporaries.
#pragma once

#include <cstddef>
#include <memory>

#include "tolva/export.hpp"

namespace tolva::detail::cpu {

struct ReleaseBuffer {
  std::size_t capacity = 0;
  void operator()(std::byte* memory) const;
};

using Buffer = std::unique_ptr<std::byte, ReleaseBuffer>;

/// Uninitialised memory aligned to 256 bytes, or a MemoryError. A few released buffers are kept for the next
/// call, since page faults on fresh memory cost more than most kernels.
Buffer allocate(std::size_t bytes);

/// Asks for huge pages under a large array that is about to be written for the first time.
TOLVA_API void advise_huge_pages(void* memory, std::size_t bytes);

}  // namespace tolva::detail::cpu
