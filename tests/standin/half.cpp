// binary16 by plain arithmetic, independent of the library's own conversions.
#include <algorithm>
#include <cmath>

#include "device/machine.hpp"

float standin_half_to_float(unsigned short bits) {
  const int exponent = bits >> 10 & 31;
  const int fraction = bits & 1023;
  float size = fraction == 0 ? INFINITY : NAN;
  if (exponent < 31) {
    size = static_cast<float>(exponent == 0 ? fraction : 1024 + fraction) * 0x1p-25F *
           static_cast<float>(1 << std::max(exponent, 1));
  }
  return (bits & 0x8000) != 0 ? -size : size;
}

unsigned short standin_float_to_half(float value) {
  if (std::isnan(value)) return 0x7fff;
  const float size = std::min(std::fabs(value), 65536.0F);
  const int exponent = size == 0 ? -14 : std::max(std::ilogb(size), -14);
  const int bits = (exponent + 14) * 1024 + static_cast<int>(std::rint(std::ldexp(size, 10 - exponent)));
  return bits | (std::signbit(value) ? 0x8000 : 0);
}
