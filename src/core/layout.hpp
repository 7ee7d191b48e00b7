// Checks and questions about the memory that a view covers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "tolva/tensor.hpp"

namespace tolva::detail {

/// The product of the extents. Past 2^63 it is a MemoryError that names `operation`.
std::int64_t element_count(std::string_view operation, std::span<const std::int64_t> shape);

/// The bytes of a dense array, checked likewise.
std::size_t byte_count(std::string_view operation, std::span<const std::int64_t> shape, DType type);

/// Refuses a view that is malformed in itself: its type, rank, extents, reach or alignment. `role` names it
/// in the message, as in "operand 1". The pointer may be null, as it is when planning.
void check_view(std::string_view operation, std::string_view role, const TensorView& tensor);

/// check_view() for a view that is about to be read: unless it is empty it needs a pointer.
void check_input(std::string_view operation, std::string_view role, const TensorView& tensor);

/// check_input(), and that the view has this shape and device, is not conjugated and does not overlap itself.
void check_output(std::string_view operation, std::string_view role, const TensorView& tensor,
                  std::span<const std::int64_t> shape, Device device);

bool is_empty(const TensorView& tensor);
bool is_contiguous(const TensorView& tensor);

/// Whether two indices name one element. Exact, but for layouts so tangled that a bounded search gives up.
bool overlaps_itself(const TensorView& tensor);

/// Whether the address ranges of two views meet.
bool may_overlap(const TensorView& a, const TensorView& b);

/// The largest power of two, up to 16, that divides the address.
inline int alignment_of(const void* pointer) {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer) | 16U;
  return static_cast<int>(address & (~address + 1));
}

}  // namespace tolva::detail
