// The element types of a decomposition.
#pragma once

#include "core/numeric.hpp"
#include "tolva/dtype.hpp"

namespace tolva::detail::linalg {

/// `output` is `input` or the type computed in. Values have its real type.
struct Types {
  DType input;
  DType output;

  DType compute() const { return accumulator_type(input); }
};

/// The spacing of a floating or complex type's numbers at 1.
constexpr double epsilon_of(DType type) {
  if (is_half(type)) return type == DType::float16 ? 0x1p-10 : 0x1p-7;
  return real_type(type) == DType::float32 ? 0x1p-23 : 0x1p-52;
}

}  // namespace tolva::detail::linalg
