// Reductions over the last axis. A row is the elements that differ only along that axis. An array is wide if
// it has that axis in full, and narrow if it has the extent 1 there or has no axes.
//
// Until a call's shapes are known, every value exists at each element, and a reduction gives its result to
// the whole row. A narrow result is then the value in the first column, which is where its gradient enters.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "kernel/call.hpp"
#include "kernel/loop.hpp"

namespace tolva::detail::kernel {

/// A row of at most one element needs no reduction.
enum class RowKind : std::uint8_t { empty, single, several };

/// How the tensor of a port meets a row.
enum class Width : std::uint8_t {
  wide,
  narrow,
  summed,  ///< A narrow result that receives the sum of the row.
};

/// What the shapes of a call mean for a function that has reductions.
struct Rows {
  /// `shape` is that of the call, and `wide_arguments` has a flag for each argument of the function. Its last
  /// `states` results become its last arguments at the next step.
  Rows(std::string_view operation, const Function& function, const Dims& shape,
       const std::vector<bool>& wide_arguments, std::size_t states);

  RowKind kind() const {
    return length == 0 ? RowKind::empty : length == 1 ? RowKind::single : RowKind::several;
  }
  /// The shape of the call, with the extent 1 at its end unless `node` is wide.
  Dims shape_of(Id node, Dims shape) const;

  std::int64_t length;
  /// For each node, whether it meets a wide argument other than through a reduction.
  std::vector<bool> wide;
};

inline bool is_wide(std::span<const std::int64_t> shape) { return !shape.empty() && shape.back() != 1; }
inline bool is_wide(const Binding& binding) { return !binding.is_number() && is_wide(binding.tensor->shape); }

/// Refuses a call, or the step of a scan, that has no last axis.
void check_reducible(std::string_view operation, int rank);

/// The loop that a back end can run, from one whose graph extends that of the function behind `rows`. There
/// is a width for each port. The loop gets a last port, for the length of a row.
Loop fit_to_rows(const Loop& loop, const Rows& rows, std::span<const Width> widths);

/// The changes to a call that go with those to its loop. Its results start at the binding `first_written`.
void fit_to_rows(LoopCall& call, const Rows& rows, std::span<const Width> widths, std::size_t first_written);

}  // namespace tolva::detail::kernel
