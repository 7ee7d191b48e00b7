// The language's functions on a GPU, for float and double.
#pragma once

#include "cuda/device/prelude.cuh"

namespace tolva::device::op {

#define TOLVA_FROM_CUDA(name, builtin)                         \
  TOLVA_DEVICE float name(float x) { return ::builtin##f(x); } \
  TOLVA_DEVICE double name(double x) { return ::builtin(x); }

TOLVA_FROM_CUDA(abs, fabs)
TOLVA_FROM_CUDA(floor, floor)
TOLVA_FROM_CUDA(ceil, ceil)
TOLVA_FROM_CUDA(round, rint)
TOLVA_FROM_CUDA(sqrt, sqrt)
TOLVA_FROM_CUDA(rsqrt, rsqrt)
TOLVA_FROM_CUDA(exp, exp)
TOLVA_FROM_CUDA(expm1, expm1)
TOLVA_FROM_CUDA(log, log)
TOLVA_FROM_CUDA(log1p, log1p)
TOLVA_FROM_CUDA(sin, sin)
TOLVA_FROM_CUDA(cos, cos)
TOLVA_FROM_CUDA(atan, atan)
TOLVA_FROM_CUDA(tanh, tanh)
TOLVA_FROM_CUDA(erf, erf)

#undef TOLVA_FROM_CUDA

TOLVA_DEVICE float pow(float x, float y) { return ::powf(x, y); }
TOLVA_DEVICE double pow(double x, double y) { return ::pow(x, y); }
TOLVA_DEVICE float multiply_add(float a, float b, float c) { return ::fmaf(a, b, c); }
TOLVA_DEVICE double multiply_add(double a, double b, double c) { return ::fma(a, b, c); }
TOLVA_DEVICE float sigmoid(float x) { return approximate_reciprocal(1 + exp(-x)); }
TOLVA_DEVICE double sigmoid(double x) { return 1 / (1 + exp(-x)); }

template <class T>
TOLVA_DEVICE T min(T a, T b) {
  return a < b || a != a ? a : b;
}

template <class T>
TOLVA_DEVICE T max(T a, T b) {
  return a > b || a != a ? a : b;
}

/// A number that many are divided by.
template <class T>
struct Divisor {
  T value;

  TOLVA_DEVICE void set(T divisor) { value = divisor; }
  TOLVA_DEVICE T divide(T x) const { return x / value; }
};

/// Holds the reciprocal to 46 bits, so that two instructions give an exact quotient exactly and any other
/// within 0.500001 ulp. Both parts have the same sign, which keeps infinities and signed zeros right.
template <>
struct Divisor<float> {
  float head;
  float tail;

  TOLVA_DEVICE void set(float divisor) {
    const float size = abs(divisor);
    const float nearest = 1 / size;
    const float below = __uint_as_float(__float_as_uint(nearest) - (multiply_add(nearest, size, -1.0F) >= 0));
    const float rest = ::fmaxf(multiply_add(-below, size, 1.0F) * nearest, 0x1p-149F);
    const bool ordinary = nearest > 0 && nearest <= 0x1.fffffep127F;
    head = ::copysignf(ordinary ? below : nearest, divisor);
    tail = ::copysignf(ordinary ? rest : nearest, divisor);
  }

  TOLVA_DEVICE float divide(float x) const { return multiply_add(x, head, x * tail); }
};

}  // namespace tolva::device::op
