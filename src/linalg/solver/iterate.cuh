// Shifted QR iteration on a real tridiagonal or bidiagonal matrix of unit size.
//
// A sweep runs over every block that is left, with the shift of the lowest, and passes a negligible link with
// an exact identity. So lanes that deflate at different times share one loop.
#pragma once

#include "linalg/solver/slot.cuh"

namespace tolva::detail::linalg {
inline namespace TOLVA_ISA_NAMESPACE {

/// Takes (upper, lower) to (c upper + s lower, c lower - s upper).
template <class R>
struct alignas(Pair<R>) Rotation {
  R c;
  R s;
};

enum class Side : unsigned char { left, right };

template <class R>
class Iteration {
 public:
  /// Sweeps touch rows first to last.
  int first = 0;
  int last;

  TOLVA_DEVICE Iteration(R* d, R* e, int n, const Problem& problem)
      : last(n - 1), d_(d), e_(e), n_(n), most_rounds_(problem.max_sweeps) {
    R size{};
    R squares{};
    TOLVA_LOOP
    for (int i = 0; i < n; ++i) {
      size = larger(size, larger(magnitude(d[i]), magnitude(e[i])));
      squares += d[i] * d[i] + e[i] * e[i];
    }
    // An implicit sweep leaves rounding errors of this size in the links. An explicit one leaves none.
    noise_ =
        constant<R>(problem.reading == Reading::general ? Limits<R>::epsilon : Limits<R>::epsilon / 2) * size;
    threshold_ = noise_;
    if (problem.tol > 0) {
      threshold_ = larger<R>(threshold_, constant<R>(problem.tol) * root(squares / constant<R>(2 * n)));
    }
  }

  /// Whether another sweep is needed and allowed.
  TOLVA_DEVICE bool advance() {
    if constexpr (fixed_size) {
      bool needed = false;
      TOLVA_LOOP
      for (int i = 0; i < last; ++i) needed |= any(is_large(e_[i]));
      return needed && take_sweep();
    } else {
      while (last > first && !any(is_large(e_[last - 1]))) --last;
      while (first < last && !any(is_large(e_[first]))) ++first;
      return first < last && take_sweep();
    }
  }

  /// Calls rotate(side, i, rotation, linked) for rows i and i + 1. Unless `linked` it is the identity.
  template <class Rotate>
  TOLVA_DEVICE void sweep(bool hermitian, Rotate rotate) {
    if (hermitian) {
      sweep_tridiagonal(rotate);
    } else {
      sweep_bidiagonal(rotate);
    }
  }

  /// Leaves in e only the links that did not converge.
  TOLVA_DEVICE void finish() {
    TOLVA_LOOP
    for (int i = 0; i < n_ - 1; ++i) e_[i] = magnitude(e_[i]) <= threshold_ ? R{} : e_[i];
  }

 protected:
  struct Corner {
    R upper;
    R link;
    R lower;
  };

  TOLVA_DEVICE Flag<R> is_large(R value) const { return magnitude(value) > threshold_; }

  /// Counts sweeps in rounds of n. Two rounds are usual. In a tight cluster rounding can hold a link just
  /// above the threshold for ever, so rounds 3 to 5 each double it.
  TOLVA_DEVICE bool take_sweep() {
    if (round_ >= most_rounds_) return false;
    if (sweeps_ == n_) {
      sweeps_ = 0;
      if (++round_ >= 3 && round_ <= 5) {
        noise_ += noise_;
        threshold_ = larger(threshold_, noise_);
      }
    }
    ++sweeps_;
    return round_ < most_rounds_;
  }

  /// The lowest 2x2 block that is still linked.
  TOLVA_DEVICE Corner corner() const {
    if constexpr (!fixed_size && !has_lanes<R>) return {d_[last - 1], e_[last - 1], d_[last]};
    Corner found{};
    TOLVA_LOOP
    for (int i = first; i < last; ++i) {
      const Flag<R> linked = is_large(e_[i]);
      found = {linked ? d_[i] : found.upper, linked ? e_[i] : found.link, linked ? d_[i + 1] : found.lower};
    }
    return found;
  }

  /// The eigenvalue of [[gap, link], [link, 0]] nearer to 0. Wilkinson's shift is kept as the corner's entry
  /// plus this, so that clusters narrower than a rounding error converge too.
  static TOLVA_DEVICE R correction(R gap, R link) {
    const R half = constant<R>(0.5) * gap;
    const R square = half * half + link * link + constant<R>(Limits<R>::tiny);
    const R radius = square * inverse_root(square);
    return link * link / (half < R{} ? radius - half : -radius - half);
  }

  // The shift is explicit: the chain from one rotation to the next is then an inverse root and two products.
  template <class Rotate>
  TOLVA_DEVICE void sweep_tridiagonal(Rotate rotate) {
    const R one = constant<R>(1);
    const auto [upper, corner_link, pivot] = corner();
    const R offset = correction(upper - pivot, corner_link);
    R diagonal = d_[first];
    R p = diagonal - pivot - offset;
    Rotation<R> previous{one, R{}};
    // Read a step ahead, since a load cannot pass the stores.
    R next_link = e_[first];
    R next_diagonal = d_[first + 1];
    TOLVA_CHAIN
    for (int i = first; i < last; ++i) {
      const Flag<R> linked = is_large(next_link);
      const R link = linked ? next_link : R{};
      const R below = next_diagonal;
      next_link = e_[i + 1];
      next_diagonal = d_[i + 2];

      const R shifted = below - pivot - offset;
      const R carried = previous.c * link;
      const R square = p * p + link * link;
      const R inverse = inverse_root(square);
      const Rotation<R> rotation{linked ? p * inverse : one, linked ? link * inverse : R{}};
      if (i > first) e_[i - 1] = previous.s * (linked ? square * inverse : p);
      p = linked ? inverse * (p * shifted - link * carried) : shifted;

      const R moved = linked ? rotation.s * (rotation.s * shifted + rotation.c * carried) : R{};
      d_[i] = diagonal + moved;
      diagonal = below - moved;
      previous = rotation;
      rotate(Side::left, i, rotation, linked);
    }
    e_[last - 1] = previous.s * p;
    d_[last] = diagonal;
  }

  /// The rotation that takes (f, g) to (r, 0), with r left in f.
  static TOLVA_DEVICE Rotation<R> annihilate(R& f, R g, Flag<R> linked) {
    const R square = f * f + g * g;
    const R inverse = inverse_root(square);
    const Flag<R> turn = linked & (square > constant<R>(Limits<R>::tiny));
    const Rotation<R> rotation{turn ? f * inverse : constant<R>(1), turn ? g * inverse : R{}};
    f = turn ? square * inverse : f;
    return rotation;
  }

  // Golub and Kahan's sweep. Its bulge dies at a zero on the diagonal, so a sweep that meets one is followed
  // by one of Demmel and Kahan's, without a shift, which carries the zero to the end of its block.
  template <class Rotate>
  TOLVA_DEVICE void sweep_bidiagonal(Rotate rotate) {
    const R one = constant<R>(1);
    const auto [upper, corner_link, pivot] = corner();
    const R offset =
        correction((upper - pivot) * (upper + pivot) + corner_link * corner_link, corner_link * pivot);
    const Flag<R> unshifted = stalled_;
    Flag<R> stalled{};
    Flag<R> inside{};
    R diagonal = d_[first];
    R f{};
    Rotation<R> left{one, R{}};
    R next_link = e_[first];
    R next_diagonal = d_[first + 1];
    Flag<R> regular = is_large(diagonal);
    TOLVA_CHAIN
    for (int i = first; i < last; ++i) {
      const Flag<R> linked = is_large(next_link);
      const R link = linked ? next_link : R{};
      const R below = next_diagonal;
      next_link = e_[i + 1];
      next_diagonal = d_[i + 2];
      stalled = stalled | (linked & !regular);
      regular = is_large(below);

      f = inside ? f : unshifted ? diagonal : (diagonal - pivot) * (diagonal + pivot) - offset;
      const Rotation<R> right = annihilate(f, unshifted ? link : (inside ? left.s : diagonal) * link, linked);
      if (i > first) e_[i - 1] = inside ? (unshifted ? left.s * f : f) : R{};

      const R beside = left.c * link;
      const R remainder = unshifted ? R{} : right.c * beside - right.s * diagonal;
      const R lower = right.c * below;
      R settled = right.c * diagonal + right.s * beside;
      left = annihilate(settled, right.s * below, linked);
      d_[i] = settled;
      f = left.c * remainder + (unshifted ? one : left.s) * lower;
      diagonal = left.c * lower - left.s * remainder;
      inside = linked;
      rotate(Side::right, i, right, linked);
      rotate(Side::left, i, left, linked);
    }
    e_[last - 1] = inside ? (unshifted ? left.s * f : f) : R{};
    d_[last] = diagonal;
    stalled_ = stalled & !unshifted;
  }

  R* d_;
  R* e_;
  int n_;
  int most_rounds_;
  int round_ = 0;
  int sweeps_ = 0;
  R noise_;
  R threshold_;
  Flag<R> stalled_{};
};

}  // namespace TOLVA_ISA_NAMESPACE
}  // namespace tolva::detail::linalg
