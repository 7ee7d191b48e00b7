// Rows that are cut into pieces take one sweep for each level of reductions, and one more for the results.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "cpu/memory.hpp"
#include "kernel/cpu/routines.hpp"

namespace tolva::detail::kernel {

/// Keeps what each piece adds to each reduction, and then the results for each row.
class Sweeps {
 public:
  /// For a loop of one step, over `rows` of so many `pieces` each.
  Sweeps(const Bytecode& code, const Routines& simd, std::int64_t rows, std::int64_t pieces);

  bool is_done() const { return level_ > last_level_; }
  /// Only the instructions and ports that the present sweep needs.
  Bytecode present_code() const;
  /// Performs a reduction of that code on a piece of `length` elements. Threads may do so for different
  /// pieces.
  void reduce(const Instruction& reduction, std::byte* const* registers, std::int64_t row, std::int64_t piece,
              std::int64_t length) const;
  void finish_sweep();

 private:
  std::byte* part(Id reduction, std::int64_t index) const {
    return parts_.get() + (slots_[reduction] * rows_ * pieces_ + index) * simd_.item_bytes;
  }

  const Bytecode& code_;
  const Routines& simd_;
  std::int64_t rows_;
  std::int64_t pieces_;
  std::vector<Instruction> reductions_;
  std::vector<int> levels_;  ///< For each register, the longest chain of reductions that ends in it.
  std::vector<int> slots_;   ///< For the register of a reduction, its place among them.
  cpu::Buffer parts_;
  int level_ = 1;
  int last_level_ = 1;
};

}  // namespace tolva::detail::kernel
