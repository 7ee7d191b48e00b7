// Copies of a rectangle between any two layouts and types.
#pragma once

#include <cstdint>

#include "cpu/isa.hpp"
#include "tolva/dtype.hpp"

namespace tolva::detail::sparse {

/// Strides count elements.
struct Rectangle {
  const void* source;
  void* target;
  std::int64_t rows;
  std::int64_t columns;
  std::int64_t source_row_stride;
  std::int64_t source_column_stride;
  std::int64_t target_row_stride;
  std::int64_t target_column_stride;
};

using MoveKernel = void (*)(const Rectangle&);

/// Null unless the types are of one size and kind, or one is a half type and the other float32.
template <cpu::Isa>
MoveKernel move_kernel(DType from, DType to);

class Mover {
 public:
  Mover() = default;
  Mover(DType from, DType to, bool conj = false);

  void operator()(Rectangle rectangle) const;

 private:
  MoveKernel kernel_ = nullptr;
  DType from_ = DType::float32;
  DType to_ = DType::float32;
  bool conj_ = false;
};

/// The address `count` elements further.
inline void* advanced(const void* pointer, std::int64_t count, DType type) {
  return const_cast<std::byte*>(static_cast<const std::byte*>(pointer)) + count * item_size(type);
}

}  // namespace tolva::detail::sparse
