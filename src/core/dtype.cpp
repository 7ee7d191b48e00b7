#include "tolva/dtype.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

namespace tolva {
namespace {

/// In NumPy's order, where a cast may only go up.
enum class Kind : std::uint8_t { boolean, unsigned_integer, signed_integer, floating, complex };

Kind kind_of(DType type) {
  if (type == DType::boolean) return Kind::boolean;
  if (is_integer(type)) return type >= DType::uint8 ? Kind::unsigned_integer : Kind::signed_integer;
  return is_complex(type) ? Kind::complex : Kind::floating;
}

/// The size of the smallest real floating type that holds the type's values.
int floating_size(DType type) {
  return is_integer(type) ? std::min(2 * item_size(type), 8) : item_size(real_type(type));
}

}  // namespace

std::string_view name(DType type) {
  constexpr std::array<std::string_view, 15> names = {
      "bool",   "int8",    "int16",    "int32",   "int64",   "uint8",     "uint16",    "uint32",
      "uint64", "float16", "bfloat16", "float32", "float64", "complex64", "complex128"};
  const auto index = static_cast<std::size_t>(type);
  return index < names.size() ? names[index] : "an unknown type";
}

DType promote(DType a, DType b) {
  if (kind_of(a) > kind_of(b)) std::swap(a, b);
  if (a == b || a == DType::boolean) return b;
  const int size = std::max(floating_size(a), floating_size(b));
  if (is_complex(b)) return size == 8 ? DType::complex128 : DType::complex64;
  if (is_floating(b)) {
    if (size == 8) return DType::float64;
    return size == 4 || is_half(a) ? DType::float32 : b;
  }
  if (kind_of(a) == kind_of(b)) return std::max(a, b);
  if (item_size(a) < item_size(b)) return b;
  if (a == DType::uint64) return DType::float64;
  const auto wider = std::bit_width(static_cast<unsigned>(item_size(a)));
  return static_cast<DType>(static_cast<int>(DType::int8) + wider);
}

bool can_cast(DType from, DType to) { return kind_of(from) <= kind_of(to); }

}  // namespace tolva
