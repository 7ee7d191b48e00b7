// One run of a loop over memory: the contract between planning and the two back ends.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/numeric.hpp"
#include "kernel/cpu/bytecode.hpp"
#include "kernel/loop.hpp"

namespace tolva::detail::kernel {

/// A number that this process has not seen yet, to stand for an object in cache keys.
std::uint64_t next_serial();

/// A loop made ready for both back ends. Immutable.
struct Program {
  explicit Program(const Loop& loop);

  ScheduledLoop schedule;
  Bytecode bytecode;
  std::uint64_t serial;
};

/// What a port reads or writes. Strides count elements.
struct Operand {
  DType dtype = DType::float32;
  /// In bytes, from the tensor's first element to that of the first step.
  std::ptrdiff_t offset = 0;
  /// Of that element, as alignment_of() counts. A temporary has the best.
  int alignment = 16;
  std::int64_t time_stride = 0;
  Dims strides;
  /// For Role::last: it is a dense array that receives the sum of each Pass::fold adjacent elements.
  bool folded = false;
  /// For Role::store in a pass over rows: it is a dense array that receives the sum of each Pass::row_group.
  bool grouped = false;
};

/// For each operand, where its first step lies, or its number as a double.
using Addresses = std::span<std::byte* const>;

inline double number_at(const void* address) { return *static_cast<const double*>(address); }

inline constexpr int min_fold = 8;
inline constexpr int max_fold = 32;

/// A longer row of an element-wise kernel is cut into pieces.
inline constexpr std::int64_t longest_whole_row = 1 << 17;
inline constexpr int max_group_elements = 1024;
inline constexpr int max_grouped_operands = 4;

/// No two elements of what is written coincide, and none is read by another element's loop. In a loop over
/// rows the last mode is the row, there is a mode before it, and a narrow operand is written once for each
/// row.
struct Pass {
  std::int64_t steps = 1;
  Dims extents;  ///< At least one, none of them 0, the innermost last.
  std::vector<Operand> operands;
  bool in_double = false;
  /// A power of two from min_fold to max_fold. It divides the innermost extent, unless that is the only one.
  int fold = max_fold;
  bool timed = false;
  /// Where an operand is grouped, so many rows that are adjacent along the mode before the last are summed.
  /// The last group along that mode may have fewer. Otherwise 0.
  int row_group = 0;
  /// Whether rows are cut into pieces that run side by side. There is one step then.
  bool in_pieces = false;

  DType compute_type() const { return in_double ? DType::float64 : DType::float32; }
  std::int64_t elements() const;
};

/// target[g, j] = the sum of source[g, j + k * width] over all k that stay below `length`.
struct SumStage {
  std::int64_t groups;
  std::int64_t length;
  std::int64_t width;
};

/// Makes one mode of neighbours that are contiguous in every operand, and drops modes of extent 1.
void merge_neighbours(Dims& extents, std::span<Operand> operands);

}  // namespace tolva::detail::kernel
