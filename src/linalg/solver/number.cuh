// The numbers that the solver is written over. A real number R is a float, a double, or on a CPU a SIMD
// vector that holds one matrix in each lane; an element T is an R or a Pair<R>. Lanes never branch apart:
// they choose with `?:`, so each gets the bits it would get beside any other neighbours.
#pragma once

#include "linalg/problem.cuh"

#ifdef TOLVA_COMPILED_ISA
#include "linalg/cpu/platform.hpp"
#else
#include "linalg/cuda/platform.cuh"
#endif

namespace tolva::detail::linalg {
inline namespace TOLVA_ISA_NAMESPACE {

/// A complex number.
template <class R>
struct alignas(sizeof(R) <= 8 ? 2 * sizeof(R) : sizeof(R)) Pair {
  R re;
  R im;

  friend TOLVA_DEVICE Pair operator+(Pair a, Pair b) { return {a.re + b.re, a.im + b.im}; }
  friend TOLVA_DEVICE Pair operator-(Pair a, Pair b) { return {a.re - b.re, a.im - b.im}; }
  friend TOLVA_DEVICE Pair operator*(R a, Pair b) { return {a * b.re, a * b.im}; }
};

template <class T>
struct Parts {
  using Real = T;
  static constexpr bool paired = false;
};
template <class R>
struct Parts<Pair<R>> {
  using Real = R;
  static constexpr bool paired = true;
};

template <class T>
using Real = typename Parts<T>::Real;
template <class T>
inline constexpr bool is_pair = Parts<T>::paired;
template <class R>
using Flag = decltype(R{} < R{});

template <class R>
struct Limits {
  static constexpr bool single = sizeof(LaneOf<R>) == 4;
  static constexpr double epsilon = single ? 0x1p-23 : 0x1p-52;
  static constexpr double smallest = single ? 0x1p-126 : 0x1p-1022;
  /// A sum of squares above this has lost nothing to underflow. In a matrix of unit size, whatever squares to
  /// less is far below rounding.
  static constexpr double tiny = single ? 1e-32 : 1e-280;
};

template <class R>
TOLVA_DEVICE R constant(double value) {
  return static_cast<LaneOf<R>>(value) - R{};
}

template <class R>
TOLVA_DEVICE R larger(R a, R b) {
  return a > b ? a : b;
}

template <class T>
TOLVA_DEVICE Real<T> real_part(T value) {
  if constexpr (is_pair<T>) {
    return value.re;
  } else {
    return value;
  }
}

template <class T>
TOLVA_DEVICE Real<T> imaginary_part(T value) {
  if constexpr (is_pair<T>) {
    return value.im;
  } else {
    return T{};
  }
}

/// A real type ignores `im`.
template <class T>
TOLVA_DEVICE T from_parts(Real<T> re, [[maybe_unused]] Real<T> im = Real<T>{}) {
  if constexpr (is_pair<T>) {
    return {re, im};
  } else {
    return re;
  }
}

template <class T>
TOLVA_DEVICE T conjugated(T value) {
  return from_parts<T>(real_part(value), -imaginary_part(value));
}

/// `value` where the flag holds, else 0.
template <class T>
TOLVA_DEVICE T only_if(Flag<Real<T>> flag, T value) {
  return from_parts<T>(flag ? real_part(value) : Real<T>{}, flag ? imaginary_part(value) : Real<T>{});
}

/// sum + a * b
template <class T>
TOLVA_DEVICE T add_product(T sum, T a, T b) {
  if constexpr (is_pair<T>) {
    return {sum.re + a.re * b.re - a.im * b.im, sum.im + a.re * b.im + a.im * b.re};
  } else {
    return sum + a * b;
  }
}

template <class T>
TOLVA_DEVICE T times(T a, T b) {
  if constexpr (is_pair<T>) {
    return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
  } else {
    return a * b;
  }
}

/// sum + Re(conj(a) * b)
template <class T>
TOLVA_DEVICE Real<T> add_overlap(Real<T> sum, T a, T b) {
  if constexpr (is_pair<T>) {
    // One addition to `sum`, since GCC 12 vectorises a loop with two of them wrongly.
    return sum + (a.re * b.re + a.im * b.im);
  } else {
    return sum + a * b;
  }
}

/// The larger of `size` and the sizes of the parts of `value`, where NaN counts as infinity.
template <class T>
TOLVA_DEVICE Real<T> widen(Real<T> size, T value) {
  using R = Real<T>;
  if constexpr (is_pair<T>) size = widen(size, value.im);
  const R own = magnitude(real_part(value));
  const R top = constant<R>(infinity());
  return larger(size, own < top ? own : top);
}

/// The exact scaling that brings a matrix to unit size, so that no square overflows or underflows.
template <class R>
struct Scaling {
  Flag<R> finite;
  R boost;  // A single power of two cannot span the subnormal numbers.
  R unit;
  R inverse;

  TOLVA_DEVICE explicit Scaling(R size) {
    const R smallest = constant<R>(Limits<R>::smallest);
    const R largest = constant<R>(1 / Limits<R>::smallest);
    finite = size < constant<R>(infinity());
    boost = size < smallest ? constant<R>(0x1p60) : constant<R>(1);
    size = larger<R>(size * boost, smallest);
    unit = leading_power(size < largest ? size : largest);
    inverse = constant<R>(1) / unit;
  }

  /// A matrix that is not finite becomes zero, so that it costs its neighbours no time.
  template <class T>
  TOLVA_DEVICE T apply(T value) const {
    return only_if<T>(finite, inverse * (boost * value));
  }

  TOLVA_DEVICE R undo(R value) const {
    return value * unit * (boost > constant<R>(1) ? constant<R>(0x1p-60) : boost);
  }
};

}  // namespace TOLVA_ISA_NAMESPACE
}  // namespace tolva::detail::linalg
