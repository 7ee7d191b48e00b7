// What a kernel built for the host and the stand-in's library share. Like all of this folder it includes no
// standard header, which keeps compiles short.
#pragma once

struct uint3 {
  unsigned x, y, z;
};

namespace standin {

enum class Access { read, write, atomic };

/// Lanes that meet must agree on the operation.
enum class WarpOperation { sync, shuffle, vote, match, reduce, load_matrices, mma };

struct Position {
  uint3 thread, block, block_extent, grid_extent;
  int lane;
};

/// A kernel's shared object describes itself with this.
struct Image {
  void (*run)(void** arguments);
  const int* max_threads;  ///< Null without launch bounds.
  char* begin;
  char* shared_begin;  ///< __shared__ variables are static ones without a value, so they make up .bss.
  char* end;
};

}  // namespace standin

#pragma GCC visibility push(default)
extern "C" {

extern standin::Position standin_position;
extern char standin_dynamic_shared[];

/// Ends the launch with an error.
[[noreturn]] void standin_fault(const char* message);

/// Faults unless this thread may access the bytes now.
void standin_access(const void* address, unsigned long bytes, unsigned long alignment,
                    standin::Access access);
bool standin_is_shared(const void* address);

/// Waits for the block. Gives how many threads passed `predicate`, and in `threads` how many arrived.
int standin_barrier(bool predicate, int line, int* threads);

/// Waits for the lanes of `mask`, then fills all[32] with their values, and the others' places with set bits.
/// Gives the lanes that took part: those of `mask` that have not exited.
unsigned standin_gather(standin::WarpOperation operation, unsigned mask, const void* value, void* all,
                        unsigned bytes);

/// A null `source` stands for zeros.
void standin_copy_async(void* target, const void* source, int bytes);
void standin_commit_copies();
void standin_wait_copies(int pending);

float standin_half_to_float(unsigned short bits);
unsigned short standin_float_to_half(float value);
}
#pragma GCC visibility pop
