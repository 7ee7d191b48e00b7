// The formulas of entries.cuh. Each is made for one matrix, and then gives entry (i, j) of its result.
#pragma once

#include "linalg/solver/couplings.cuh"
#include "linalg/solver/rules.cuh"
#include "linalg/solver/spectral.cuh"
#include "linalg/solver/turned_ties.cuh"
#include "linalg/triangular/formulas.cuh"

namespace tolva::detail::linalg {
inline namespace TOLVA_ISA_NAMESPACE {

template <class T>
struct Identity : Operands<T> {
  TOLVA_DEVICE T operator()(int i, int j) const { return from_parts<T>(i == j ? 1 : 0); }
};

/// From ascending eigenvalues, first = a and second = v. One that has overflowed is found again. If there is
/// a `diagonal` the eigenvalues are stored in it for the adjoint, as NaN where the function is, so that the
/// gradient is NaN too.
template <class T>
struct FunctionValues : Operands<T> {
  using R = Real<T>;

  TOLVA_DEVICE T operator()(int, int j) const {
    const T result = of_value(j);
    const Strided& kept = this->entries.diagonal;
    if (kept.data != nullptr) {
      const R mapped = real_part(result);
      static_cast<R*>(kept.data)[this->matrix * kept.batch + j * kept.column] =
          mapped == mapped ? this->value(j) : mapped;
    }
    return result;
  }

  TOLVA_DEVICE T of_value(int j) const {
    const R x = this->value(j);
    if (x != x) return from_parts<T>(x);
    if (hides_hermitian_part(j)) return not_defined<T>();
    const bool doubtful = x < 0 && Spectral<R>(this->entries, R{}).needs_positive();
    const Spectral<R> function(this->entries, doubtful && is_negative_by_rounding(j) ? -x : R{});
    return from_parts<T>(is_in_range(x) ? function.value(x) : function.value_beyond(shrunk(j)));
  }

  /// Whether row j is so large that the Hermitian part is only the rounding in the matrix.
  TOLVA_DEVICE bool hides_hermitian_part(int j) const {
    R largest{};
    TOLVA_CHAIN
    for (int k = 0; k < j + 1; ++k) largest = widen(largest, this->first(j, k));
    return largest > this->size && static_cast<R>(this->entries.asymmetry) * largest >= this->size;
  }

  /// Whether rounding in the entries that eigenvalue j is made from, or in the solver, explains its sign.
  TOLVA_DEVICE bool is_negative_by_rounding(int j) const {
    const int n = this->entries.count;
    const R tolerance = static_cast<R>(this->entries.tolerance);
    const R x = this->value(j);
    const bool overflowed = !is_in_range(this->size);
    const R largest = overflowed ? larger(-shrunk(0), shrunk(n - 1)) : this->size;
    if ((overflowed ? -static_cast<R>(shrink) * x : -x) > tolerance * largest) return false;
    R noise{};
    TOLVA_LOOP
    for (int i = 0; i < n; ++i)
      noise += tolerance * squared(vector(i, j)) * size_of(real_part(this->first(i, i)));
    if (-x <= noise) return true;
    // Whatever the error in the vector, its Rayleigh quotient shows only what is in the matrix.
    return rayleigh_quotient(j, overflowed ? static_cast<R>(shrink) : R(1)) >= -tolerance * linked_size(j);
  }

  /// The size of the rows linked to those of vector j, whose rounding is left in a row that has cancelled.
  TOLVA_DEVICE R linked_size(int j) const {
    R linked{};
    TOLVA_LOOP
    for (int i = 0; i < this->entries.count; ++i) {
      R largest{};
      TOLVA_LOOP
      for (int k = 0; k < this->entries.count; ++k) {
        if (size_of(this->first(i, k)) + size_of(this->first(k, i)) != 0)
          largest = widen(largest, real_part(this->first(k, k)));
      }
      linked += squared(vector(i, j)) * largest;
    }
    return linked;
  }

  static TOLVA_DEVICE bool is_in_range(R x) { return magnitude(x) < static_cast<R>(infinity()); }

  /// Eigenvalue j times `shrink`.
  TOLVA_DEVICE R shrunk(int j) const {
    const R factor = static_cast<R>(shrink);
    return is_in_range(this->value(j)) ? factor * this->value(j) : rayleigh_quotient(j, factor);
  }

  TOLVA_STEP R rayleigh_quotient(int j, R factor) const {
    R quotient = 0;
    TOLVA_LOOP
    for (int i = 0; i < this->entries.count; ++i) {
      T image{};
      TOLVA_LOOP
      for (int k = 0; k < this->entries.count; ++k) {
        image = image + times(factor * this->input(i, k), vector(k, j));
      }
      quotient += real_part(times(conjugated(vector(i, j)), image));
    }
    return quotient;
  }

  TOLVA_DEVICE T vector(int i, int j) const { return this->template read<T>(this->entries.second, i, j); }
};

/// From first = v^H grad v, the gradient in the eigenbasis, by Daleckii and Krein's formula.
template <class T>
struct FunctionCoupling : Operands<T> {
  TOLVA_DEVICE T operator()(int i, int j) const {
    using R = Real<T>;
    // Nothing here says how large an eigenvalue was that has overflowed.
    const R noise = static_cast<R>(this->entries.tolerance) * this->size;
    const R slope = this->size < static_cast<R>(infinity())
                        ? Spectral<R>(this->entries, noise).slope(this->value(i), this->value(j))
                        : static_cast<R>(not_a_number());
    return slope * hermitian_entry(Reading::mean, this->first(i, j), this->first(j, i), i == j);
  }
};

// The rest stand before and after a vendor's solver, which must see only finite matrices of a safe size.

/// The size of each column of `first`, or with `by_rows` of each row.
template <class T>
struct LineSizes : Operands<T> {
  TOLVA_DEVICE Real<T> operator()(int, int line) const {
    const Entries& all = this->entries;
    const Index step = all.by_rows ? all.first.column : all.first.row;
    const T* const source = static_cast<const T*>(all.first.data) + this->matrix * all.first.batch +
                            line * (all.by_rows ? all.first.row : all.first.column);
    const bool lower = all.reading == Reading::lower;
    Real<T> size = lower ? widen(Real<T>{}, real_part(source[line * step])) : Real<T>{};
    const int end = lower && all.by_rows ? line : all.length;
    for (int k = lower && !all.by_rows ? line + 1 : 0; k < end; ++k) size = widen(size, source[k * step]);
    return size;
  }
};

template <class T>
struct Largest : Operands<T> {
  TOLVA_DEVICE Real<T> operator()(int, int) const { return this->size; }
};

/// The transpose, which is column-major, of a matrix or of a Hermitian one's lower triangle. A matrix that is
/// zero or not finite becomes the identity.
template <class T>
struct ScaledCopy : Operands<T> {
  Scaling<Real<T>> scaling{this->size, static_cast<Real<T>>(this->entries.target)};

  TOLVA_DEVICE T operator()(int j, int i) const {
    if (this->size == 0 || !scaling.finite) return from_parts<T>(i == j ? 1 : 0);
    const Reading reading = this->entries.reading;
    if (reading == Reading::general) return scaling.apply(this->input(i, j));
    if (i < j) return T{};
    const T upper = reading == Reading::mean ? this->input(j, i) : T{};
    return scaling.apply(hermitian_entry(reading, this->input(i, j), upper, i == j));
  }
};

template <class T>
struct RestoredValues : Operands<T> {
  TOLVA_DEVICE Real<T> operator()(int, int j) const {
    const auto scaled = this->template read<Real<T>>(this->entries.diagonal, 0, j);
    const Scaling<Real<T>> scaling(this->size, static_cast<Real<T>>(this->entries.target));
    return this->size == 0 ? 0 : this->health() * scaling.undo(scaled);
  }
};

template <class T>
struct RestoredVectors : Operands<T> {
  Real<T> factor = this->health();

  TOLVA_DEVICE T operator()(int i, int j) const { return factor * this->input(i, j); }
};

template <class T>
struct Outcomes : Operands<T> {
  TOLVA_DEVICE int operator()(int, int) const { return this->outcome(); }
};

/// Calls `visitor.template operator()<F>()` with the formula's struct.
template <class T, class Visitor>
TOLVA_DEVICE void visit_formula(Formula formula, Visitor visitor) {
  // clang-format off
  switch (formula) {
    case Formula::identity: return visitor.template operator()<Identity<T>>();
    case Formula::eigh_coupling: return visitor.template operator()<EighCoupling<T>>();
    case Formula::svd_coupling: return visitor.template operator()<SvdCoupling<T>>();
    case Formula::divide_columns: return visitor.template operator()<DivideColumns<T>>();
    case Formula::weights: return visitor.template operator()<Weights<T>>();
    case Formula::notes: return visitor.template operator()<Notes<T>>();
    case Formula::probes: return visitor.template operator()<Probes<T>>();
    case Formula::function_values: return visitor.template operator()<FunctionValues<T>>();
    case Formula::function_coupling: return visitor.template operator()<FunctionCoupling<T>>();
    case Formula::line_sizes: return visitor.template operator()<LineSizes<T>>();
    case Formula::largest: return visitor.template operator()<Largest<T>>();
    case Formula::scaled_copy: return visitor.template operator()<ScaledCopy<T>>();
    case Formula::restored_values: return visitor.template operator()<RestoredValues<T>>();
    case Formula::restored_vectors: return visitor.template operator()<RestoredVectors<T>>();
    case Formula::outcomes: return visitor.template operator()<Outcomes<T>>();
    case Formula::anchors: return visitor.template operator()<Anchors<T>>();
    case Formula::phases: return visitor.template operator()<Phases<T>>();
    case Formula::turned_columns: return visitor.template operator()<TurnedColumns<T>>();
    case Formula::noise: return visitor.template operator()<Noise<T>>();
    case Formula::masked: return visitor.template operator()<Masked<T>>();
    case Formula::turned_ties: return visitor.template operator()<TurnedTies<T>>();
    case Formula::kept_part: return visitor.template operator()<KeptPart<T>>();
    case Formula::exchanged_rows: return visitor.template operator()<ExchangedRows<T>>();
    case Formula::product: return;
  }
  // clang-format on
}

/// Writes the entries of rows [top, bottom) and columns [left, right) of one matrix.
template <class F>
TOLVA_DEVICE void write_entries(const F& formula, int top, int bottom, int left, int right) {
  const Strided& out = formula.entries.out;
  auto* const target = static_cast<decltype(formula(0, 0))*>(out.data) + formula.matrix * out.batch;
  for (int i = top; i < bottom; ++i) {
    for (int j = left; j < right; ++j) target[i * out.row + j * out.column] = formula(i, j);
  }
}

}  // namespace TOLVA_ISA_NAMESPACE
}  // namespace tolva::detail::linalg
