// The plain data that leads the kernel through a pass. Host code includes this too.
#pragma once

namespace tolva::detail::blocks::on_gpu {

inline constexpr int block_threads = 128;
/// The rows and the columns of a tile of a matrix product.
inline constexpr int tile_side = 64;
inline constexpr int elements_per_thread = 4;

/// The terms that one step of a matrix product takes.
constexpr int tile_depth(int item_bytes) { return item_bytes == 16 ? 8 : 16; }
/// The lines of a tile are padded, which spreads them over the banks of shared memory.
constexpr int tile_pitch(int item_bytes) { return tile_depth(item_bytes) + 4; }

struct Level {
  long long extent;
  long long stride;
};

/// From a position among some modes, counted as one, to an offset in one array.
struct Walk {
  /// That of the outermost mode. The others are levels, from the innermost.
  long long stride;
  int first_level;
  int levels;
};

/// A block of a factor. Its lines are the rows of `a` or the columns of `b`.
struct FactorEntry {
  long long offset;
  Walk batch;
  Walk lines;
  Walk terms;
};

struct PairEntry {
  FactorEntry a;
  FactorEntry b;
  long long terms;
};

enum class Method : int {
  /// Tiles of a matrix product pass through shared memory.
  tiles,
  /// Each element is summed by one thread, or by one warp. All free modes then count as the batch.
  by_thread,
  by_warp,
};

struct TargetEntry {
  long long offset;
  Walk batch;
  Walk rows;
  Walk columns;
  long long batch_count;
  long long row_count;
  long long column_count;
  int first_pair;
  int pairs;
  /// Those of a tile, over all pairs.
  int steps;
  Method method;
  bool is_partial;
};

/// The work of one block of threads.
struct Job {
  int target;
  int index;
};

struct Params {
  const Job* jobs;
  const TargetEntry* targets;
  const PairEntry* pairs;
  const Level* levels;
  const void* a;
  /// Null if there is one factor.
  const void* b;
  void* result;
  void* partials;
  bool conj_a;
  bool conj_b;
};

}  // namespace tolva::detail::blocks::on_gpu
