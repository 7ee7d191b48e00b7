// CUDA's mathematical and bit functions. The approximate ones are exact here.
#pragma once

#define STANDIN_UNARY(name)                 \
  extern "C" double name(double) noexcept;  \
  extern "C" float name##f(float) noexcept; \
  inline float name(float x) { return name##f(x); }
#define STANDIN_BINARY(name, Second32, Second64)      \
  extern "C" double name(double, Second64) noexcept;  \
  extern "C" float name##f(float, Second32) noexcept; \
  inline float name(float x, Second32 y) { return name##f(x, y); }
// clang-format off
STANDIN_UNARY(fabs) STANDIN_UNARY(sqrt) STANDIN_UNARY(cbrt) STANDIN_UNARY(floor) STANDIN_UNARY(ceil)
STANDIN_UNARY(trunc) STANDIN_UNARY(round) STANDIN_UNARY(rint) STANDIN_UNARY(nearbyint) STANDIN_UNARY(exp)
STANDIN_UNARY(exp2) STANDIN_UNARY(exp10) STANDIN_UNARY(expm1) STANDIN_UNARY(log) STANDIN_UNARY(log2)
STANDIN_UNARY(log10) STANDIN_UNARY(log1p) STANDIN_UNARY(logb) STANDIN_UNARY(sin) STANDIN_UNARY(cos)
STANDIN_UNARY(tan) STANDIN_UNARY(asin) STANDIN_UNARY(acos) STANDIN_UNARY(atan) STANDIN_UNARY(sinh)
STANDIN_UNARY(cosh) STANDIN_UNARY(tanh) STANDIN_UNARY(asinh) STANDIN_UNARY(acosh) STANDIN_UNARY(atanh)
STANDIN_UNARY(erf) STANDIN_UNARY(erfc)
STANDIN_BINARY(pow, float, double) STANDIN_BINARY(fmin, float, double) STANDIN_BINARY(fmax, float, double)
STANDIN_BINARY(fmod, float, double) STANDIN_BINARY(hypot, float, double) STANDIN_BINARY(atan2, float, double)
STANDIN_BINARY(copysign, float, double) STANDIN_BINARY(nextafter, float, double)
STANDIN_BINARY(ldexp, int, int) STANDIN_BINARY(scalbn, int, int) STANDIN_BINARY(frexp, int*, int*)

extern "C" {
double fma(double, double, double) noexcept;
float fmaf(float, float, float) noexcept;
int ilogb(double) noexcept;
int ilogbf(float) noexcept;
double nan(const char*) noexcept;
float nanf(const char*) noexcept;
void sincos(double, double*, double*) noexcept;
void sincosf(float, float*, float*) noexcept;
}
// clang-format on

#define STANDIN_REAL(T, letter, suffix)                                              \
  inline T rsqrt(T x) { return 1 / sqrt(x); }                                        \
  inline T abs(T x) { return fabs(x); }                                              \
  inline T min(T a, T b) { return fmin(a, b); }                                      \
  inline T max(T a, T b) { return fmax(a, b); }                                      \
  inline T rhypot##suffix(T a, T b) { return 1 / hypot(a, b); }                      \
  inline T normcdf##suffix(T x) { return erfc(-x * T(0.70710678118654752440)) / 2; } \
  inline bool isnan(T x) { return __builtin_isnan(x); }                              \
  inline bool isinf(T x) { return __builtin_isinf(x); }                              \
  inline bool isfinite(T x) { return __builtin_isfinite(x); }                        \
  inline bool signbit(T x) { return __builtin_signbit(x); }                          \
  inline T __##letter##add_rn(T a, T b) { return a + b; }                            \
  inline T __##letter##sub_rn(T a, T b) { return a - b; }                            \
  inline T __##letter##mul_rn(T a, T b) { return a * b; }                            \
  inline T __##letter##div_rn(T a, T b) { return a / b; }                            \
  inline T __##letter##rcp_rn(T x) { return 1 / x; }                                 \
  inline T __##letter##sqrt_rn(T x) { return sqrt(x); }                              \
  inline T __fma##suffix##_rn(T a, T b, T c) { return fma##suffix(a, b, c); }
STANDIN_REAL(float, f, f)
STANDIN_REAL(double, d, )

inline float fma(float a, float b, float c) { return fmaf(a, b, c); }
inline float rsqrtf(float x) { return rsqrt(x); }
inline float __frsqrt_rn(float x) { return static_cast<float>(rsqrt(double{x})); }
inline float __fdividef(float a, float b) { return a / b; }
inline float fdividef(float a, float b) { return a / b; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
inline float __tanhf(float x) { return tanhf(x); }
inline float __powf(float x, float y) { return powf(x, y); }
inline int __float2int_rn(float x) { return static_cast<int>(rintf(x)); }
inline int __float2int_rz(float x) { return static_cast<int>(x); }
inline int __float2int_rd(float x) { return static_cast<int>(floorf(x)); }
inline float __double2float_rn(double x) { return static_cast<float>(x); }

#define STANDIN_EXTREMES(A, B)                        \
  inline auto min(A a, B b) { return a < b ? a : b; } \
  inline auto max(A a, B b) { return a < b ? b : a; }
#define STANDIN_INTEGER(T)                     \
  inline T abs(T x) { return x < 0 ? -x : x; } \
  STANDIN_EXTREMES(T, T)                       \
  STANDIN_EXTREMES(T, unsigned T)              \
  STANDIN_EXTREMES(unsigned T, T)              \
  STANDIN_EXTREMES(unsigned T, unsigned T)
STANDIN_INTEGER(int)
STANDIN_INTEGER(long)
STANDIN_INTEGER(long long)
inline long long llabs(long long x) { return abs(x); }

inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline int __double2hiint(double x) { return static_cast<int>(__double_as_longlong(x) >> 32); }
inline int __double2loint(double x) { return static_cast<int>(__double_as_longlong(x)); }
inline double __hiloint2double(int high, int low) {
  return __longlong_as_double(static_cast<long long>(high) << 32 | static_cast<unsigned>(low));
}

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x == 0 ? 32 : __builtin_clz(x); }
inline int __clzll(long long x) { return x == 0 ? 64 : __builtin_clzll(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned long long>(a) * b >> 32; }
inline int __mulhi(int a, int b) { return static_cast<long long>(a) * b >> 32; }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return (static_cast<unsigned long long>(high) << 32 | low) >> (shift & 31);
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return (static_cast<unsigned long long>(high) << 32 | low) << (shift & 31) >> 32;
}

inline unsigned __brev(unsigned x) {
  unsigned reversed = 0;
  for (int bit = 0; bit < 32; ++bit) reversed |= (x >> bit & 1) << (31 - bit);
  return reversed;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = static_cast<unsigned long long>(high) << 32 | low;
  unsigned result = 0;
  for (int place = 0; place < 4; ++place)
    result |= (bytes >> 8 * (selector >> 4 * place & 7) & 0xff) << 8 * place;
  return result;
}
