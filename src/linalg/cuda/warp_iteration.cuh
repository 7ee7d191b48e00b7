// The tridiagonal QR iteration on a whole warp, for matrices so large that a multiprocessor holds few.
//
// One thread would wait for an inverse root at every rotation. But the pivot p_i that defines rotation i is
// P_i / sqrt(S_(i-1)), where P is the Sturm sequence of the shifted matrix and S_i = P_i^2 + e_i^2 S_(i-1).
// Those two recurrences wait for one product a step, and the rest is done for 32 rotations at once.
#pragma once

#include "linalg/solver/iterate.cuh"

namespace tolva::detail::linalg {
inline namespace gpu {

/// Every lane makes every call, but for finish(). A sweep covers only the lowest block that is still linked.
template <class R>
class WarpIteration : public Iteration<R> {
 public:
  using Iteration<R>::Iteration;
  using Iteration<R>::first;
  using Iteration<R>::last;

  TOLVA_DEVICE bool advance() {
    __syncwarp();
    last = search_down(last, true);
    first = search_down(last, false);
    return first < last && this->take_sweep();
  }

  template <class Rotate>
  TOLVA_DEVICE void sweep(bool, Rotate rotate) {
    R* const d = this->d_;
    R* const e = this->e_;
    const R pivot = d[last];
    const R offset = this->correction(d[last - 1] - pivot, e[last - 1]);
    Sturm sturm{d[first] - pivot - offset};
    Rotation<R> rotation{1, 0};
    R moved = 0;
#pragma unroll 1
    for (int start = first; start <= last; start += 32) {
      const int i = start + lane_;
      const bool linked = i < last;
      const R diagonal = i <= last ? d[i] : 0;
      const R link = linked ? e[i] : 0;
      const R shifted = linked ? d[i + 1] - pivot - offset : 0;
      const R p = static_cast<R>(pivots(sturm, shifted, double{link} * link, last - start));
      __syncwarp();

      const R square = p * p + link * link;
      const R inverse = inverse_root(square);
      const R c_before = pass_on(rotation.c, linked ? p * inverse : 1);
      const R s_before = pass_on(rotation.s, linked ? link * inverse : 0);
      const R moved_before =
          pass_on(moved, rotation.s * (rotation.s * shifted + rotation.c * c_before * link));
      if (i <= last) d[i] = diagonal - moved_before + moved;
      if (i <= last && i > first) e[i - 1] = s_before * (linked ? square * inverse : p);
      if (linked) rotate(Side::left, i, rotation, true);
    }
  }

 private:
  /// P_i, P_(i-1) and S_(i-1), in any common scale. In doubles they stay in range for eight steps.
  struct Sturm {
    double current;
    double previous = 1;
    double squares = 1;
  };

  /// The highest row up to `row` whose link to the one above is large, or is not. Else 0.
  TOLVA_DEVICE int search_down(int row, bool large) const {
    for (;; row -= 32) {
      const int own = row - lane_;
      const unsigned found =
          __ballot_sync(device::full_warp, own <= 0 || this->is_large(this->e_[own - 1]) == large);
      if (found != 0) return row - (__ffs(found) - 1);
    }
  }

  /// Steps through the lanes' rows as far as lane `last_lane`, and gives each its pivot.
  TOLVA_DEVICE double pivots(Sturm& sturm, R shifted, double link_square, int last_lane) const {
    Sturm own = sturm;
#pragma unroll 1
    for (int group = 0; group < 32 && group < last_lane; group += 8) {
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const int step = group + k;
        const double diagonal = device::shuffle(shifted, step);
        const double weight = device::shuffle(link_square, step);
        sturm = {fma(diagonal, sturm.current, -weight * sturm.previous), sturm.current,
                 fma(weight, sturm.squares, sturm.current * sturm.current)};
        if (lane_ == step + 1) own = sturm;
      }
      const double scale = device::estimate_inverse_root(sturm.squares);
      sturm = {scale * sturm.current, scale * sturm.previous, scale * scale * sturm.squares};
    }
    return own.current * inverse_root(own.squares);
  }

  /// Sets `value` to `next`, and returns that of the row above, which for lane 0 is lane 31's last.
  TOLVA_DEVICE R pass_on(R& value, R next) const {
    const R given = lane_ == 31 ? value : next;
    value = next;
    return device::shuffle(given, (lane_ + 31) % 32);
  }

  int lane_ = threadIdx.x % 32;
};

}  // namespace gpu
}  // namespace tolva::detail::linalg
