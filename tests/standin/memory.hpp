// The devices' memory, which is the host's. Call these under the driver's lock.
#pragma once

#include <cstddef>

namespace standin {

inline constexpr std::size_t max_shared_bytes = std::size_t{228} << 10;

/// Null if the devices together would hold more than a test should. Memory that no kernel will run on is
/// not `backed`: it is left untouched, so it costs nothing.
void* allocate(std::size_t bytes, int device, bool backed);

/// Gives whether `memory` came from allocate().
bool release(void* memory);

/// Whether the bytes start in device memory and run past its end.
bool overruns(const void* address, std::size_t bytes);

std::size_t allocated_bytes();

}  // namespace standin
