// The block that is running. There is one in the process: the driver's lock lets one launch run at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "device/machine.hpp"

#define STANDIN_API extern "C" __attribute__((visibility("default")))

namespace standin {

inline constexpr int max_block_threads = 1024;
inline constexpr std::size_t stack_bytes = std::size_t{512} << 10;

/// Fills memory that holds no value yet: NaN in every floating-point type, and -1.
inline constexpr int poison = 0xff;

struct Thread {
  enum class State : std::uint8_t { ready, at_warp, at_barrier, exited };
  struct Meeting {
    WarpOperation operation;
    unsigned mask;
    const void* value;
    void* all;
    unsigned bytes;
  };
  struct Copy {
    void* target;
    const void* source;
    int bytes;
    int group;
  };

  int index = 0;
  uint3 position{};
  State state = State::ready;
  char* stack = nullptr;
  void* fiber = nullptr;
  Meeting meeting{};
  int barrier_line = 0;
  std::uint64_t warp_met_at = 0;
  std::vector<Copy> copies;
  int open_group = 0;
};

struct Block {
  const Image* image = nullptr;
  void** arguments = nullptr;
  int device = 0;
  std::size_t dynamic_shared_bytes = 0;
  Thread* running = nullptr;

  /// Counts the meetings of warps and blocks, to tell whether one lies between two accesses.
  std::uint64_t clock = 0;
  std::uint64_t barrier_at = 0;

  /// Empty while all is well.
  std::string fault;
  /// The calls that led to the fault, as offsets into the image.
  std::vector<std::size_t> trace;
};

extern Block block;

/// Runs the block that `block` and `standin_position` describe, to its end or its first fault.
void run_block();

}  // namespace standin
