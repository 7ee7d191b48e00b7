// CUDA C++'s keywords, types and built-in functions for the host compiler. Every kernel starts with this.
#pragma once

#include "machine.hpp"

#define __CUDACC__
#define __CUDACC_RTC__
#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __shared__ static
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((condition) ? void() : standin_fault("an assumption is false"))

#define threadIdx (standin_position.thread)
#define blockIdx (standin_position.block)
#define blockDim (standin_position.block_extent)
#define gridDim (standin_position.grid_extent)

/// For the stand-in's own functions, whose accesses need no checks.
#define STANDIN_UNCHECKED __attribute__((no_sanitize("kernel-address", "undefined"))) inline

using size_t = unsigned long;
using ptrdiff_t = long;
inline constexpr int warpSize = 32;

#define STANDIN_VECTORS(name, T)                                                 \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; };                             \
  struct alignas(sizeof(T) == 8 ? 16 : 4 * sizeof(T)) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                     \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
STANDIN_VECTORS(char, signed char)
STANDIN_VECTORS(uchar, unsigned char)
STANDIN_VECTORS(short, short)
STANDIN_VECTORS(ushort, unsigned short)
STANDIN_VECTORS(int, int)
STANDIN_VECTORS(uint, unsigned)
STANDIN_VECTORS(longlong, long long)
STANDIN_VECTORS(ulonglong, unsigned long long)
STANDIN_VECTORS(float, float)
STANDIN_VECTORS(double, double)

extern "C" {
int printf(const char* format, ...);
void* memcpy(void* target, const void* source, size_t bytes) noexcept;
void* memset(void* target, int value, size_t bytes) noexcept;
}

inline void __trap() { standin_fault("the kernel trapped"); }

#include "arithmetic.hpp"
#include "cooperation.hpp"

namespace standin {

// A reference parameter is passed as a pointer.
template <class T>
struct Argument {
  STANDIN_UNCHECKED static T& from(void* value) { return *static_cast<T*>(value); }
};
template <class T>
struct Argument<T&> {
  STANDIN_UNCHECKED static T& from(void* value) { return **static_cast<T**>(value); }
};

template <size_t... indices>
struct Indices {};

template <class... Parameters, size_t... indices>
STANDIN_UNCHECKED void call(void (*kernel)(Parameters...), void** arguments, Indices<indices...>) {
  kernel(Argument<Parameters>::from(arguments[indices])...);
}

template <class... Parameters>
void call(void (*kernel)(Parameters...), void** arguments) {
  call(kernel, arguments, Indices<__integer_pack(sizeof...(Parameters))...>{});
}

}  // namespace standin

extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], __bss_start[], _end[];

/// Follows the kernel's text.
#define STANDIN_EXPORT(name)                                                                      \
  extern "C" __attribute__((weak)) int name##_max_threads;                                        \
  extern "C" __attribute__((visibility("default")))                                               \
  const standin::Image standin_image = {[](void** arguments) { standin::call(name, arguments); }, \
                                        &name##_max_threads, __ehdr_start, __bss_start, _end};
