// The common part of the toolkit's header, for CUDA text that users write.
#pragma once

struct __half {
  unsigned short bits;

  __half() = default;
  __half(float value) : bits(standin_float_to_half(value)) {}
  operator float() const { return standin_half_to_float(bits); }
};

struct alignas(4) __half2 {
  __half x, y;
};

using half = __half;
using half2 = __half2;

inline half __float2half(float value) { return value; }
inline half __float2half_rn(float value) { return value; }
inline float __half2float(half value) { return value; }
inline half2 __float2half2_rn(float value) { return {value, value}; }
inline half2 __floats2half2_rn(float low, float high) { return {low, high}; }
inline half2 __float22half2_rn(float2 value) { return {value.x, value.y}; }
inline float2 __half22float2(half2 value) { return {value.x, value.y}; }
inline half2 __half2half2(half value) { return {value, value}; }
inline half2 __halves2half2(half low, half high) { return {low, high}; }
inline half __low2half(half2 value) { return value.x; }
inline half __high2half(half2 value) { return value.y; }
inline float __low2float(half2 value) { return value.x; }
inline float __high2float(half2 value) { return value.y; }

#define STANDIN_HALF_UNARY(one, pair, expression) \
  inline half one(half value) {                   \
    const float a = value;                        \
    return expression;                            \
  }                                               \
  inline half2 pair(half2 a) { return {one(a.x), one(a.y)}; }
#define STANDIN_HALF_COMPARE(name, symbol)                                   \
  inline bool __h##name(half a, half b) { return float(a) symbol float(b); } \
  inline half2 __h##name##2(half2 a, half2 b) {                              \
    return {float(__h##name(a.x, b.x)), float(__h##name(a.y, b.y))};         \
  }
#define STANDIN_HALF_BINARY(one, pair, symbol)                                   \
  inline half one(half a, half b) { return float(a) symbol float(b); }           \
  inline half2 pair(half2 a, half2 b) { return {one(a.x, b.x), one(a.y, b.y)}; } \
  inline half2 operator symbol(half2 a, half2 b) { return pair(a, b); }          \
  inline half2& operator symbol## = (half2 & a, half2 b) { return a = pair(a, b); }

// clang-format off
STANDIN_HALF_UNARY(__hneg, __hneg2, -a) STANDIN_HALF_UNARY(__habs, __habs2, fabsf(a))
STANDIN_HALF_UNARY(hexp, h2exp, expf(a)) STANDIN_HALF_UNARY(hlog, h2log, logf(a))
STANDIN_HALF_UNARY(hsqrt, h2sqrt, sqrtf(a)) STANDIN_HALF_UNARY(hrcp, h2rcp, 1 / a)
STANDIN_HALF_COMPARE(eq, ==) STANDIN_HALF_COMPARE(ne, !=) STANDIN_HALF_COMPARE(lt, <)
STANDIN_HALF_COMPARE(le, <=) STANDIN_HALF_COMPARE(gt, >) STANDIN_HALF_COMPARE(ge, >=)
STANDIN_HALF_BINARY(__hadd, __hadd2, +) STANDIN_HALF_BINARY(__hsub, __hsub2, -)
STANDIN_HALF_BINARY(__hmul, __hmul2, *) STANDIN_HALF_BINARY(__hdiv, __h2div, /)

inline half __hfma(half a, half b, half c) { return fmaf(a, b, c); }
inline half2 __hfma2(half2 a, half2 b, half2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; }
inline half2 __hgeu2(half2 a, half2 b) { return __float2half2_rn(1) - __hlt2(a, b); }
// clang-format on
