// What the solver needs of a CPU, for scalars and for SIMD vectors. Include "linalg/solver/number.cuh".
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "cpu/simd.hpp"

#define TOLVA_DEVICE __attribute__((always_inline)) inline
/// Marks a large step that is worth no more than one copy.
#define TOLVA_STEP inline
#define TOLVA_LOOP
#define TOLVA_CHAIN

namespace tolva::detail::linalg {
inline namespace TOLVA_ISA_NAMESPACE {

using std::exp, std::expm1, std::log, std::log1p, std::pow;

inline constexpr bool fixed_size = false;
/// Longer sums go in blocks of this many terms, which keeps their rounding error small.
inline constexpr int sum_block = 256;

template <class R>
inline constexpr bool has_lanes = !std::is_floating_point_v<R>;

template <class R>
auto first_lane() {
  if constexpr (has_lanes<R>) {
    return cpu::Lane<R>{};
  } else {
    return R{};
  }
}

template <class R>
using LaneOf = decltype(first_lane<R>());

constexpr double infinity() { return std::numeric_limits<double>::infinity(); }
constexpr double not_a_number() { return std::numeric_limits<double>::quiet_NaN(); }

template <class F>
TOLVA_INLINE bool any(F flag) {
  if constexpr (std::is_integral_v<F>) {
    return flag != 0;
  } else {
    return cpu::any_lane(flag);
  }
}

template <class R>
TOLVA_INLINE R magnitude(R value) {
  if constexpr (has_lanes<R>) {
    return cpu::absolute(value);
  } else {
    return std::abs(value);
  }
}

template <class R>
TOLVA_INLINE R root(R value) {
  if constexpr (has_lanes<R>) {
    return cpu::square_root(value);
  } else {
    return std::sqrt(value);
  }
}

/// 1 / sqrt(value) to within rounding, for a normal positive number.
template <class R>
TOLVA_INLINE R inverse_root(R value) {
  // The quotient and the root overlap, and neither waits for the other.
  return root(value) * (1 / value);
}

/// The largest power of two that a normal positive number reaches.
template <class R>
TOLVA_INLINE R leading_power(R value) {
  using Word = std::conditional_t<sizeof(LaneOf<R>) == 4, std::int32_t, std::int64_t>;
  using Bits = std::conditional_t<has_lanes<R>, cpu::Vec<Word>, Word>;
  constexpr auto exponent = std::bit_cast<Word>(std::numeric_limits<LaneOf<R>>::infinity());
  return __builtin_bit_cast(R, __builtin_bit_cast(Bits, value) & exponent);
}

}  // namespace TOLVA_ISA_NAMESPACE
}  // namespace tolva::detail::linalg
