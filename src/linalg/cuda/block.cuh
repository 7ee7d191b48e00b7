// The matrices of one thread block: where they lie, and how they come from and go to global memory.
//
// A Config, which the plan writes, has the types Element, Input and Output, and these constants:
//   hermitian, vectors, full      what is asked for
//   team, split                   threads to a matrix, and to one of its rows
//   rows, columns                 the extents, or 0 if they are arguments
//   x_pitch, y_pitch              likewise
//   x_width, y_width              bounds on the extents, or 0
//   x_shared, y_shared            whether the array is in shared memory or in the workspace
#pragma once

#include "linalg/cuda/arrangement.cuh"
#include "linalg/solver/solve.cuh"

namespace tolva::detail::linalg {
inline namespace gpu {

/// A thread's share of `matrices` arrays of rows x columns. Neighbouring threads take entries that are
/// neighbours in `array`.
class Cursor {
 public:
  int matrix;

  TOLVA_DEVICE Cursor(const Strided& array, int rows, int columns)
      : by_rows_(llabs(array.column) <= llabs(array.row) || rows == 1),
        inners_(by_rows_ ? columns : rows),
        outers_(by_rows_ ? rows : columns) {
    split(threadIdx.x, matrix, outer_, inner_);
    split(blockDim.x, matrix_step_, outer_step_, inner_step_);
  }

  TOLVA_DEVICE int row() const { return by_rows_ ? outer_ : inner_; }
  TOLVA_DEVICE int column() const { return by_rows_ ? inner_ : outer_; }

  TOLVA_DEVICE void next() {
    inner_ += inner_step_;
    const bool carry = inner_ >= inners_;
    inner_ -= carry ? inners_ : 0;
    outer_ += outer_step_ + carry;
    const bool overflow = outer_ >= outers_;
    outer_ -= overflow ? outers_ : 0;
    matrix += matrix_step_ + overflow;
  }

 private:
  TOLVA_DEVICE void split(unsigned index, int& whole, int& outer, int& inner) const {
    inner = index % inners_;
    outer = index / inners_ % outers_;
    whole = index / inners_ / outers_;
  }

  bool by_rows_;
  int inners_;
  int outers_;
  int outer_;
  int inner_;
  int matrix_step_;
  int outer_step_;
  int inner_step_;
};

template <class Config>
class Block {
 public:
  using T = typename Config::Element;
  using R = Real<T>;

  const Problem& problem;
  const int matrices = blockDim.x / Config::team;
  const int rows = Config::rows > 0 ? Config::rows : problem.rows;
  const int columns = Config::columns > 0 ? Config::columns : problem.columns;
  /// The batch index of matrix 0.
  Index first = Index{blockIdx.x} * matrices;

  TOLVA_DEVICE explicit Block(const SolverParams& params)
      : problem(params.problem), arrangement_(params.arrangement) {
    char* const memory = device::dynamic_shared();
    ranges_ = reinterpret_cast<int*>(memory + Arrangement::partial_sums * sizeof(T));
    small_ = reinterpret_cast<R*>(ranges_ + (fixed_size ? 0 : matrices * Arrangement::range_bytes / 4));
    T* const rest = reinterpret_cast<T*>(small_ + matrices * arrangement_.small_stride);
    x_ = Config::x_shared ? rest : static_cast<T*>(arrangement_.x_workspace) + first * arrangement_.x_stride;
    y_ = Config::y_shared ? rest + (Config::x_shared ? matrices * static_cast<int>(arrangement_.x_stride) : 0)
                          : static_cast<T*>(arrangement_.y_workspace) + first * arrangement_.y_stride;
  }

  /// How many of the block's matrices are in the batch.
  TOLVA_DEVICE int present() const {
    return problem.batch - first < matrices ? static_cast<int>(problem.batch - first) : matrices;
  }

  TOLVA_DEVICE T* partial_sums() const { return reinterpret_cast<T*>(device::dynamic_shared()); }
  TOLVA_DEVICE int* range(int matrix, int buffer) const { return ranges_ + 4 * matrix + 2 * buffer; }

  TOLVA_DEVICE Slot<T> slot(int matrix) const {
    R* const small = small_ + matrix * arrangement_.small_stride;
    const int padded = fixed_size ? 0 : columns + 2;
    return {Config::hermitian,
            Config::vectors,
            rows,
            columns,
            x_ + matrix * narrow<Config::x_shared>(arrangement_.x_stride),
            Config::x_pitch > 0 ? Config::x_pitch : narrow<Config::x_shared>(arrangement_.x_pitch),
            y_ + matrix * narrow<Config::y_shared>(arrangement_.y_stride),
            Config::y_pitch > 0 || !Config::vectors ? Config::y_pitch : arrangement_.y_pitch,
            small,
            small + padded,
            small + 2 * padded};
  }

  /// Fills every x, with zeros past the end of the batch.
  TOLVA_DEVICE void load() const {
    constexpr int in_flight = sizeof(T) <= 8 ? 8 : 4;
    const int count = present();
    const Strided& a = problem.a;
    const auto* const source = static_cast<const typename Config::Input*>(a.data) + first * a.batch;
    for (Cursor at(a, rows, columns); at.matrix < matrices;) {
      typename Config::Input entries[in_flight];
      T* targets[in_flight];
#pragma unroll
      for (int k = 0; k < in_flight; ++k, at.next()) {
        entries[k] = {};
        if (at.matrix < count)
          entries[k] = source[at.matrix * a.batch + at.row() * a.row + at.column() * a.column];
        targets[k] = at.matrix < matrices ? slot(at.matrix).x_row(at.column()) + at.row() : nullptr;
      }
#pragma unroll
      for (int k = 0; k < in_flight; ++k) {
        const T entry = device::convert<T>(entries[k]);
        if (targets[k] != nullptr) *targets[k] = problem.conjugate ? conjugated(entry) : entry;
      }
    }
    __syncthreads();
  }

  TOLVA_DEVICE void put_left(int matrix, int i, int j, T entry) const {
    if (matrix < present()) put<typename Config::Output>(problem.left, matrix, i, j, entry);
  }

  TOLVA_DEVICE void put_outcome(int matrix, R outcome) const {
    if (problem.info.data != nullptr && matrix < present()) put<int>(problem.info, matrix, 0, 0, outcome);
  }

  TOLVA_DEVICE void store() const {
    using Output = typename Config::Output;
    __syncthreads();
    for_each_kept<false>(problem.values, 1, [&](int matrix, const Slot<T>& own, int, int j, int place) {
      put<Real<Output>>(problem.values, matrix, 0, place, own.value(j));
    });
    if constexpr (!Config::vectors) return;
    for_each_kept<false>(problem.left, rows, [&](int matrix, const Slot<T>& own, int i, int j, int place) {
      put<Output>(problem.left, matrix, i, place, own.left_sign(j) * own.x_row(j)[i]);
    });
    if constexpr (Config::hermitian) return;
    for_each_kept<true>(problem.right, columns, [&](int matrix, const Slot<T>& own, int i, int j, int place) {
      put<Output>(problem.right, matrix, place, i, own.right_sign(j) * own.y_row(j)[i]);
    });
    if constexpr (Config::full) spoil_complements();
  }

 private:
  /// Offsets in shared memory need only 32 bits.
  template <bool shared>
  static TOLVA_DEVICE auto narrow(Index value) {
    return static_cast<device::Conditional<shared, int, Index>>(value);
  }

  template <class Stored, class Value>
  TOLVA_DEVICE void put(const Strided& array, int matrix, int i, int j, Value value) const {
    static_cast<Stored*>(array.data)[(first + matrix) * array.batch + i * array.row + j * array.column] =
        device::convert<Stored>(value);
  }

  /// Visits entry i of each vector j that is stored, where `array` has the vectors as rows or as columns.
  template <bool as_rows, class Visit>
  TOLVA_DEVICE void for_each_kept(const Strided& array, int length, Visit visit) const {
    const int count = present();
#pragma unroll 2
    for (Cursor at(array, as_rows ? columns : length, as_rows ? length : columns); at.matrix < count;
         at.next()) {
      const Slot<T> own = slot(at.matrix);
      const int j = as_rows ? at.row() : at.column();
      const int place = static_cast<int>(own.place(j));
      if (place < problem.kept) visit(at.matrix, own, as_rows ? at.column() : at.row(), j, place);
    }
  }

  /// The vectors that a full SVD adds were stored before anyone knew that their matrix would fail.
  TOLVA_DEVICE void spoil_complements() const {
    const int matrix = threadIdx.x / Config::team;
    const R value = slot(matrix).value(0);
    if (value == value) return;
    for (int i = 0; i < rows; ++i) {
      for (int j = columns + threadIdx.x % Config::team; j < rows; j += Config::team) {
        put_left(matrix, i, j, from_parts<T>(value, value));
      }
    }
  }

  const Arrangement& arrangement_;
  int* ranges_;
  R* small_;
  T* x_;
  T* y_;
};

}  // namespace gpu
}  // namespace tolva::detail::linalg
