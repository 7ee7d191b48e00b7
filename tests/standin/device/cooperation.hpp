// CUDA's barriers, warp operations, atomics and cache hints.
#pragma once

namespace standin {

template <class T>
struct Same {
  using Type = T;
};

/// Every lane's value.
template <class T>
struct Warp {
  T lanes[32];
  unsigned members;

  STANDIN_UNCHECKED Warp(WarpOperation operation, unsigned mask, const T& value)
      : members(standin_gather(operation, mask, &value, lanes, sizeof(T))) {}

  /// The members whose value has these bits.
  STANDIN_UNCHECKED unsigned holding(T value) const {
    unsigned found = 0;
    for (int lane = 0; lane < 32; ++lane) {
      found |= unsigned{__builtin_memcmp(&lanes[lane], &value, sizeof(T)) == 0} << lane;
    }
    return found & members;
  }
};

template <class T>
STANDIN_UNCHECKED T shuffle(unsigned mask, T value, int width, int source) {
  if (width < 1 || width > 32 || (width & (width - 1)) != 0)
    standin_fault("a shuffle's width is no power of 2");
  return Warp<T>(WarpOperation::shuffle, mask, value).lanes[source];
}

STANDIN_UNCHECKED int lane() { return standin_position.lane; }

}  // namespace standin

inline void __syncthreads(int line = __builtin_LINE()) { standin_barrier(false, line, nullptr); }
inline int __syncthreads_count(int predicate, int line = __builtin_LINE()) {
  return standin_barrier(predicate != 0, line, nullptr);
}
inline int __syncthreads_or(int predicate, int line = __builtin_LINE()) {
  return __syncthreads_count(predicate, line) != 0;
}
inline int __syncthreads_and(int predicate, int line = __builtin_LINE()) {
  int threads = 0;
  const int passed = standin_barrier(predicate != 0, line, &threads);
  return passed == threads;
}
inline void __syncwarp(unsigned mask = ~0U) { standin::Warp<char>(standin::WarpOperation::sync, mask, 0); }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __nanosleep(unsigned) {}

/// Lanes run one at a time here, as a GPU is free to make them.
inline unsigned __activemask() { return 1U << standin::lane(); }

// The unary plus promotes narrow types, as CUDA's overloads do.
template <class T>
auto __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return standin::shuffle(mask, +value, width, (standin::lane() & -width) | (source & (width - 1)));
}
template <class T>
auto __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32) {
  const int lane = standin::lane();
  const int source = lane ^ (bits & 31);
  return standin::shuffle(mask, +value, width, source <= (lane | (width - 1)) ? source : lane);
}
template <class T>
auto __shfl_up_sync(unsigned mask, T value, unsigned distance, int width = 32) {
  const int lane = standin::lane();
  const int source = lane - static_cast<int>(distance & 31);
  return standin::shuffle(mask, +value, width, source >= (lane & -width) ? source : lane);
}
template <class T>
auto __shfl_down_sync(unsigned mask, T value, unsigned distance, int width = 32) {
  const int lane = standin::lane();
  const int source = lane + static_cast<int>(distance & 31);
  return standin::shuffle(mask, +value, width, source <= (lane | (width - 1)) ? source : lane);
}

inline unsigned __ballot_sync(unsigned mask, int predicate) {
  return standin::Warp<char>(standin::WarpOperation::vote, mask, predicate != 0).holding(1);
}
inline int __any_sync(unsigned mask, int predicate) { return __ballot_sync(mask, predicate) != 0; }
inline int __all_sync(unsigned mask, int predicate) { return __ballot_sync(mask, !predicate) == 0; }

template <class T>
unsigned __match_any_sync(unsigned mask, T value) {
  return standin::Warp<T>(standin::WarpOperation::match, mask, value).holding(value);
}
template <class T>
unsigned __match_all_sync(unsigned mask, T value, int* same) {
  const standin::Warp<T> warp(standin::WarpOperation::match, mask, value);
  *same = warp.holding(value) == warp.members;
  return *same ? mask : 0;
}

#define STANDIN_REDUCE(name, expression)                                           \
  template <class T>                                                               \
  STANDIN_UNCHECKED T __reduce_##name##_sync(unsigned mask, T a) {                 \
    const standin::Warp<T> warp(standin::WarpOperation::reduce, mask, a);          \
    for (int lane = 0; lane < 32; ++lane) {                                        \
      const T b = warp.lanes[lane];                                                \
      if (lane != standin::lane() && (warp.members >> lane & 1)) a = (expression); \
    }                                                                              \
    return a;                                                                      \
  }
#define STANDIN_ATOMIC(name, expression)                                   \
  template <class T>                                                       \
  STANDIN_UNCHECKED T name(T* target, typename standin::Same<T>::Type b) { \
    standin_access(target, sizeof(T), sizeof(T), standin::Access::atomic); \
    const T a = *target;                                                   \
    *target = (expression);                                                \
    return a;                                                              \
  }
#define STANDIN_LOAD(name)  \
  template <class T>        \
  T name(const T* source) { \
    return *source;         \
  }
#define STANDIN_STORE(name)                                     \
  template <class T>                                            \
  void name(T* target, typename standin::Same<T>::Type value) { \
    *target = value;                                            \
  }

// clang-format off
#if __CUDA_ARCH__ >= 800
STANDIN_REDUCE(add, a + b) STANDIN_REDUCE(min, min(a, b)) STANDIN_REDUCE(max, max(a, b))
STANDIN_REDUCE(and, a & b) STANDIN_REDUCE(or, a | b) STANDIN_REDUCE(xor, a ^ b)
#endif
STANDIN_ATOMIC(atomicAdd, a + b) STANDIN_ATOMIC(atomicSub, a - b) STANDIN_ATOMIC(atomicExch, b)
STANDIN_ATOMIC(atomicMin, min(a, b)) STANDIN_ATOMIC(atomicMax, max(a, b))
STANDIN_ATOMIC(atomicAnd, a & b) STANDIN_ATOMIC(atomicOr, a | b) STANDIN_ATOMIC(atomicXor, a ^ b)
STANDIN_ATOMIC(atomicInc, a >= b ? 0 : a + 1) STANDIN_ATOMIC(atomicDec, a == 0 || a > b ? b : a - 1)
STANDIN_LOAD(__ldg) STANDIN_LOAD(__ldca) STANDIN_LOAD(__ldcg) STANDIN_LOAD(__ldcs) STANDIN_LOAD(__ldlu)
STANDIN_LOAD(__ldcv) STANDIN_STORE(__stwb) STANDIN_STORE(__stcg) STANDIN_STORE(__stcs) STANDIN_STORE(__stwt)

template <class T>
STANDIN_UNCHECKED T atomicCAS(T* target, typename standin::Same<T>::Type expected,
                              typename standin::Same<T>::Type value) {
  standin_access(target, sizeof(T), sizeof(T), standin::Access::atomic);
  return *target == expected ? atomicExch(target, value) : *target;
}
// clang-format on
