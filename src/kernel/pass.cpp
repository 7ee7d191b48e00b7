#include "kernel/pass.hpp"

#include <algorithm>
#include <atomic>

namespace tolva::detail::kernel {
namespace {

std::atomic<std::uint64_t> serials = 0;

}  // namespace

std::uint64_t next_serial() { return serials++; }

Program::Program(const Loop& loop) : schedule(loop), bytecode(schedule), serial(next_serial()) {}

std::int64_t Pass::elements() const {
  std::int64_t count = 1;
  for (const std::int64_t extent : extents) count *= extent;
  return count;
}

void merge_modes(Dims& extents, std::span<Operand> operands) {
  std::size_t kept = 0;
  for (std::size_t mode = 0; mode < extents.size(); ++mode) {
    const std::int64_t extent = extents[mode];
    if (extent == 1) continue;
    const bool joins = kept > 0 && std::ranges::all_of(operands, [&](const Operand& operand) {
                         return operand.strides[kept - 1] == operand.strides[mode] * extent;
                       });
    if (!joins) extents[kept++] = 1;
    extents[kept - 1] *= extent;
    for (Operand& operand : operands) operand.strides[kept - 1] = operand.strides[mode];
  }
  extents.resize(kept);
  if (kept == 0) extents = {1};
  for (Operand& operand : operands) {
    operand.strides.resize(kept);
    if (kept == 0) operand.strides = {1};
  }
}

}  // namespace tolva::detail::kernel
