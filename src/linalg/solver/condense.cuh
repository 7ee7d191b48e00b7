// Householder reduction to a real tridiagonal or bidiagonal matrix, and the bases that it leaves.
#pragma once

#include "linalg/solver/slot.cuh"

namespace tolva::detail::linalg {
inline namespace TOLVA_ISA_NAMESPACE {

/// H = 1 - factor v v^H, for which H^H maps the vector it was made from to (head, 0, ..., 0).
template <class T>
struct Reflector {
  T factor;
  Real<T> head;
};

/// Makes the reflector of source[i * stride] for i in [begin, end), and writes v[i]. The two may be one.
template <class Team, class T>
TOLVA_STEP Reflector<T> make_reflector(Team& team, const T* source, Index stride, T* v, int begin, int end) {
  using R = Real<T>;
  const T lead = source[begin * stride];
  const R re = real_part(lead);
  const R im = imaginary_part(lead);
  R rest = team.sum(fold<R, Team::size>(begin + 1 + team.rank, end, [=](R sum, int i) {
    return add_overlap(sum, source[i * stride], source[i * stride]);
  }));
  if constexpr (is_pair<T>) rest += im * im;

  const R one = constant<R>(1);
  const Flag<R> needed = rest > constant<R>(Limits<R>::tiny);
  const R norm = root(needed ? re * re + rest : one);
  const R head = re < R{} ? norm : -norm;
  const R gap = re - head;
  const T factor = only_if<T>(needed, from_parts<T>(-gap / head, -im / head));
  const T scale = only_if<T>(
      needed, is_pair<T> ? one / (gap * gap + im * im) * from_parts<T>(gap, -im) : from_parts<T>(one / gap));

  assign<Team::size>(v, 1, begin + 1 + team.rank, end,
                     [=](int i) { return times(scale, source[i * stride]); });
  if (team.rank == 0) v[begin] = from_parts<T>(one);
  team.sync();
  return {factor, needed ? head : re};
}

/// v^H y over [begin, end), by one group.
template <class Team, class T>
TOLVA_DEVICE T inner_product(Team& team, const T* v, const T* y, Index stride, int begin, int end) {
  return team.sum_group(fold<T, Team::split>(begin + team.part, end, [=](T sum, int i) {
    return add_product(sum, conjugated(v[i]), y[i * stride]);
  }));
}

/// y -= factor v v^H y, by one group.
template <class Team, class T>
TOLVA_STEP void reflect(Team& team, const T* v, T factor, T* y, Index stride, int begin, int end) {
  const T weight = times(T{} - factor, inner_product(team, v, y, stride, begin, end));
  assign<Team::split>(y, stride, begin + team.part, end,
                      [=](int i) { return add_product(y[i * stride], weight, v[i]); });
}

/// Leaves reflector k in row k of x, from k + 1 on.
template <class Team, class T>
TOLVA_STEP void tridiagonalize(Team& team, const Slot<T>& slot) {
  using R = Real<T>;
  const int n = slot.columns;
  T* const p = slot.right_factors();
  TOLVA_LOOP
  for (int k = 0; k < n - 1; ++k) {
    T* const v = slot.x_row(k);
    const Reflector<T> reflector = make_reflector(team, v, 1, v, k + 1, n);
    if (team.rank == 0) {
      slot.d[k] = real_part(v[k]);
      slot.e[k] = reflector.head;
      slot.left_factors()[k] = reflector.factor;
    }
    if (!is_pair<T> && k == n - 2) break;

    // With p = factor A v, H^H A H = A - v p^H - p v^H + Re(factor p^H v) v v^H.
    R overlap{};
    TOLVA_LOOP
    for (int j = k + 1 + team.group; j < n; j += Team::groups) {
      const T entry = times(reflector.factor, inner_product(team, slot.x_row(j), v, 1, k + 1, n));
      if (team.part == 0) {
        p[j] = entry;
        overlap = add_overlap(overlap, entry, times(reflector.factor, v[j]));
      }
    }
    overlap = team.sum(overlap);
    TOLVA_LOOP
    for (int j = k + 1 + team.group; j < n; j += Team::groups) {
      T* const row = slot.x_row(j);
      const T along_v = conjugated(overlap * v[j] - p[j]);
      const T along_p = conjugated(T{} - v[j]);
      assign<Team::split>(row, 1, k + 1 + team.part, n, [=](int i) {
        return add_product(add_product(row[i], along_v, v[i]), along_p, p[i]);
      });
    }
    team.sync();
  }
  if (team.rank == 0) slot.d[n - 1] = real_part(slot.x_row(n - 1)[n - 1]);
  team.sync();
}

/// Leaves left reflector k in row k of x from k on, and right reflector k in row k of y from k + 1 on.
/// Returns the product of their determinants, if they are real.
template <class Team, class T>
TOLVA_STEP Real<T> bidiagonalize(Team& team, const Slot<T>& slot) {
  using R = Real<T>;
  const int m = slot.rows;
  const int n = slot.columns;
  R parity = constant<R>(1);
  TOLVA_LOOP
  for (int k = 0; k < n; ++k) {
    T* const u = slot.x_row(k);
    const Reflector<T> left = make_reflector(team, u, 1, u, k, m);
    parity = real_part(left.factor) > R{} ? -parity : parity;
    if (team.rank == 0) {
      slot.d[k] = left.head;
      slot.left_factors()[k] = left.factor;
    }
    if (k == n - 1) break;
    TOLVA_LOOP
    for (int j = k + 1 + team.group; j < n; j += Team::groups) {
      reflect(team, u, conjugated(left.factor), slot.x_row(j), 1, k, m);
    }
    team.sync();

    T* const v = slot.y_row(k);
    const Reflector<T> right = make_reflector(team, slot.x + k, slot.x_pitch, v, k + 1, n);
    parity = real_part(right.factor) > R{} ? -parity : parity;
    if (team.rank == 0) {
      slot.e[k] = right.head;
      slot.right_factors()[k] = right.factor;
    }
    if (!is_pair<T> && k == n - 2) continue;
    Alone alone;
    TOLVA_LOOP
    for (int i = k + 1 + team.rank; i < m; i += Team::size) {
      reflect(alone, v, conjugated(right.factor), slot.x + i, slot.x_pitch, k + 1, n);
    }
    team.sync();
  }
  team.sync();
  return parity;
}

/// Replaces the reflectors in `count` rows, of which reflector k starts at k + offset, by the first `count`
/// columns of their product.
template <class Team, class T>
TOLVA_STEP void expand(Team& team, T* rows, Index pitch, int count, int length, const T* factors,
                       int offset) {
  const T one = from_parts<T>(constant<Real<T>>(1));
  TOLVA_LOOP
  for (int k = count - 1 - offset; k >= 0; --k) {
    const int pivot = k + offset;
    const T* const v = rows + k * pitch;
    const T factor = factors[k];
    TOLVA_LOOP
    for (int j = pivot + 1 + team.group; j < count; j += Team::groups) {
      reflect(team, v, factor, rows + j * pitch, 1, pivot, length);
    }
    if (offset == 0) team.sync();
    T* const row = rows + pivot * pitch;
    assign<Team::size>(row, 1, team.rank, pivot + 1, [=](int i) { return i == pivot ? one - factor : T{}; });
    assign<Team::size>(row, 1, pivot + 1 + team.rank, length,
                       [=](int i) { return times(T{} - factor, v[i]); });
    team.sync();
  }
  if (offset == 0) return;
  assign<Team::size>(rows, 1, team.rank, length, [=](int i) { return i == 0 ? one : T{}; });
  team.sync();
}

template <class Team, class T>
TOLVA_STEP void expand_bases(Team& team, const Slot<T>& slot) {
  const int n = slot.columns;
  expand(team, slot.x, slot.x_pitch, n, slot.rows, slot.left_factors(), slot.hermitian ? 1 : 0);
  if (!slot.hermitian) expand(team, slot.y, slot.y_pitch, n, n, slot.right_factors(), 1);
}

/// Calls emit(i, j, entry) for the left vectors j >= columns that a full SVD adds. They are made a few at a
/// time in `spare` rows after those of x, before expand_bases(), and no rotation touches them.
template <class Team, class T, class Emit>
TOLVA_STEP void complete_basis(Team& team, const Slot<T>& slot, int spare, Emit emit) {
  const int m = slot.rows;
  if (team.group < spare) {
    T* const row = slot.x_row(slot.columns + team.group);
    TOLVA_LOOP
    for (int j = slot.columns + team.group; j < m; j += spare) {
      assign<Team::split>(row, 1, team.part, m,
                          [=](int i) { return from_parts<T>(constant<Real<T>>(i == j ? 1 : 0)); });
      TOLVA_LOOP
      for (int k = slot.columns - 1; k >= 0; --k) {
        team.sync_group();
        reflect(team, slot.x_row(k), slot.left_factors()[k], row, 1, k, m);
      }
      team.sync_group();
      TOLVA_LOOP
      for (int i = team.part; i < m; i += Team::split) emit(i, j, row[i]);
    }
  }
  team.sync();
}

}  // namespace TOLVA_ISA_NAMESPACE
}  // namespace tolva::detail::linalg
