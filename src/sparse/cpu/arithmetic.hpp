// What the inner loops share. Only for *.isa.cpp files.
#pragma once

#include <complex>

#include "cpu/simd.hpp"

namespace tolva::detail::sparse {
inline namespace TOLVA_ISA_NAMESPACE {

using cpu::broadcast;
using cpu::lanes;
using cpu::load;
using cpu::load_first;
using cpu::reduce_add;
using cpu::store;
using cpu::store_first;
using cpu::Vec;

template <class T>
struct RealOf {
  using Type = T;
};
template <class T>
struct RealOf<std::complex<T>> {
  using Type = T;
};
template <class T>
using Real = typename RealOf<T>::Type;

/// a * b + c. Unlike the product of std::complex, it calls no library function to repair infinities.
template <class T>
TOLVA_INLINE T add_product(T a, T b, T c) {
  if constexpr (is_complex_v<T>) {
    return {c.real() + a.real() * b.real() - a.imag() * b.imag(),
            c.imag() + a.real() * b.imag() + a.imag() * b.real()};
  } else {
    return a * b + c;
  }
}

}  // namespace TOLVA_ISA_NAMESPACE
}  // namespace tolva::detail::sparse
