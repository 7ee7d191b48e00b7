// Element types.
#pragma once

#include <complex>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "tolva/export.hpp"

namespace tolva {

/// The numbers are part of the C ABI.
enum class DType : std::uint8_t {
  boolean = 0,
  int8 = 1,
  int16 = 2,
  int32 = 3,
  int64 = 4,
  uint8 = 5,
  uint16 = 6,
  uint32 = 7,
  uint64 = 8,
  float16 = 9,
  bfloat16 = 10,
  float32 = 11,
  float64 = 12,
  complex64 = 13,
  complex128 = 14,
};

/// The storage of an IEEE binary16 number.
struct Half {
  std::uint16_t bits;
};

/// The storage of a bfloat16 number.
struct BFloat16 {
  std::uint16_t bits;
};

constexpr bool is_integer(DType type) { return type >= DType::int8 && type <= DType::uint64; }
constexpr bool is_half(DType type) { return type == DType::float16 || type == DType::bfloat16; }
constexpr bool is_floating(DType type) { return type >= DType::float16 && type <= DType::float64; }
constexpr bool is_complex(DType type) { return type >= DType::complex64; }

constexpr int item_size(DType type) {
  constexpr int sizes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16};
  return sizes[static_cast<std::size_t>(type)];
}

/// The type of the real part.
constexpr DType real_type(DType type) {
  if (type == DType::complex64) return DType::float32;
  return type == DType::complex128 ? DType::float64 : type;
}

/// NumPy's name, such as "float32".
TOLVA_API std::string_view name(DType type);

/// NumPy's promotion. bfloat16 counts as float16 does, and the two together give float32.
TOLVA_API DType promote(DType a, DType b);

/// NumPy's "same_kind" rule.
TOLVA_API bool can_cast(DType from, DType to);

template <class T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, bool>) {
    return DType::boolean;
  } else if constexpr (std::is_integral_v<T>) {
    constexpr int log_size = sizeof(T) == 8 ? 3 : sizeof(T) / 2;
    return static_cast<DType>(static_cast<int>(std::is_signed_v<T> ? DType::int8 : DType::uint8) + log_size);
  } else if constexpr (std::is_same_v<T, Half>) {
    return DType::float16;
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return DType::bfloat16;
  } else if constexpr (std::is_same_v<T, float>) {
    return DType::float32;
  } else if constexpr (std::is_same_v<T, double>) {
    return DType::float64;
  } else if constexpr (std::is_same_v<T, std::complex<float>>) {
    return DType::complex64;
  } else {
    static_assert(std::is_same_v<T, std::complex<double>>, "not an element type of tolva");
    return DType::complex128;
  }
}

/// A number passed by value. An integer stays exact over all 64 bits.
class Scalar {
 public:
  template <class T, std::enable_if_t<std::is_integral_v<T>, int> = 0>
  constexpr Scalar(T value)
      : value_(static_cast<double>(value)), integer_(static_cast<std::int64_t>(value)), is_integer_(true) {}
  constexpr Scalar(double value) : value_(value) {}
  template <class T>
  constexpr Scalar(std::complex<T> value) : value_(value) {}

  constexpr std::complex<double> complex() const { return value_; }
  constexpr double real() const { return value_.real(); }
  /// Whether the number was given as an integer; only then is integer() its value.
  constexpr bool is_integer() const { return is_integer_; }
  constexpr std::int64_t integer() const { return integer_; }
  constexpr bool is_zero() const { return value_ == 0.0; }
  constexpr bool is_one() const { return value_ == 1.0; }

 private:
  std::complex<double> value_;
  std::int64_t integer_ = 0;
  bool is_integer_ = false;
};

}  // namespace tolva
