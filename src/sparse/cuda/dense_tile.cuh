// A tile of the dense operand in shared memory, and its product with blocks on tensor cores.
#pragma once

#include "sparse/cuda/result.cuh"

namespace tolva::detail::sparse {

/// C::depth rows of C::width columns, as `Stored`. With `along_rows`, a column's elements are adjacent.
template <class C, class Stored, bool along_rows, int padding>
struct DenseTile {
  using T = typename C::Value;

  static constexpr int pitch = (along_rows ? C::depth : C::width) + padding;
  static constexpr int bytes = pitch * (along_rows ? C::width : C::depth) * sizeof(Stored);
  static constexpr int offset_bytes = C::width * sizeof(int64);

  /// Where each column starts in x. Those past the end stand for the last pack again.
  static TOLVA_DEVICE void find_columns(const ProductParams& p, int64 first_column, int64* offsets) {
    const int64 last = p.columns - (C::x_along_rows ? 1 : C::x_pack);
    for (int column = threadIdx.x; column < C::width; column += C::threads) {
      offsets[column] =
          Column<C>(p, first_column + column < p.columns ? first_column + column : last).offset(p.x);
    }
    __syncthreads();
  }

  /// As load(), by lines on the copy engine, for a tile in the order and type of x. Returns the warp's bytes.
  static TOLVA_DEVICE int load_in_bulk(const ProductParams& p, const int64* offsets, int64 first_row,
                                       int rows, int columns, Stored* tile, uint64* signal) {
    constexpr int warps = C::threads / 32;
    const int warp = threadIdx.x / 32;
    const int lines = along_rows ? columns : rows;
    const int line_bytes = (along_rows ? rows : columns) * sizeof(T);
    for (int line = warp + threadIdx.x % 32 * warps; line < lines; line += C::threads) {
      const int64 start =
          along_rows ? offsets[line] + first_row : offsets[0] + (first_row + line) * p.x.row_stride;
      copy_bulk(tile + line * pitch, static_cast<const T*>(p.x.data) + start, line_bytes, signal);
    }
    return (lines - warp + warps - 1) / warps * line_bytes;
  }

  /// Starts to copy `rows` rows from `first_row` on. The rest of the tile is left as it is.
  static TOLVA_DEVICE void load(const ProductParams& p, const int64* offsets, int64 first_row, int rows,
                                Stored* tile) {
    constexpr int pack = along_rows == C::x_along_rows && sizeof(Stored) == sizeof(T) ? C::x_pack : 1;
    const int64 row_stride = C::x_along_rows ? 1 : p.x.row_stride;
    const T* x = static_cast<const T*>(p.x.data) + first_row * row_stride;
    const auto move = [&](const T* column_top, int row, int column) {
      Stored* target = tile + (along_rows ? column * pitch + row : row * pitch + column);
      if constexpr (sizeof(Stored) == sizeof(T) && pack * sizeof(T) >= 4) {
        copy_async<pack * sizeof(T)>(target, column_top + row * row_stride);
      } else {
        *target = convert<Stored>(column_top[row * row_stride]);
      }
    };
    // Adjacent lanes follow x. When the tile runs the other way, 8 rows of 4 columns meet no bank twice.
    constexpr int packs = (C::x_along_rows ? C::depth : C::width) / pack;
    constexpr int wanted = C::x_along_rows && !along_rows ? 8 : C::threads & -C::threads;
    constexpr int lanes = packs < wanted ? packs : wanted;
    constexpr int row_step = C::x_along_rows ? lanes * pack : C::threads / lanes;
    constexpr int column_step = C::x_along_rows ? C::threads / lanes : lanes * pack;
    const int own_row = C::x_along_rows ? threadIdx.x % lanes * pack : threadIdx.x / lanes;
    const int own_column = C::x_along_rows ? threadIdx.x / lanes : threadIdx.x % lanes * pack;
    const auto move_all = [&](bool whole) {
#pragma unroll
      for (int j = 0; j < C::width; j += column_step) {
        if (C::width % column_step != 0 && own_column + j >= C::width) break;
        const T* column_top = x + offsets[own_column + j];
#pragma unroll
        for (int i = 0; i < C::depth; i += row_step) {
          if ((whole && C::depth % row_step == 0) || own_row + i < rows)
            move(column_top, own_row + i, own_column + j);
        }
      }
    };
    if (rows == C::depth) {
      move_all(true);
    } else {
      move_all(false);
    }
  }
};

/// Half numbers in the order of x. A row of 16 bytes more than a multiple of 32 keeps ldmatrix off conflicts.
template <class C>
struct HalfTile : DenseTile<C, typename C::Value, C::x_along_rows, 8> {
  using T = typename C::Value;
  using Base = DenseTile<C, T, C::x_along_rows, 8>;

  /// sums[i] += a[i] times the 16 rows of the tile from `corner` on, for 8 * `count` columns.
  template <int height, int count>
  static TOLVA_DEVICE void multiply(const unsigned (&a)[height][4], const T* corner,
                                    float (*sums)[count][4]) {
    const int lane = threadIdx.x % 32;
    const int near = lane & 8;
    const int far = lane / 16 * 8;
    const T* own = corner + (C::x_along_rows ? (lane % 8 + far) * Base::pitch + near
                                             : (lane % 8 + near) * Base::pitch + far);
#pragma unroll
    for (int pair = 0; pair < count / 2; ++pair) {
      unsigned b[4];
      load_matrices<!C::x_along_rows>(b, own + 16 * pair * (C::x_along_rows ? Base::pitch : 1));
#pragma unroll
      for (int i = 0; i < height; ++i) {
        mma_half<is_same<T, BFloat16>>(sums[i][2 * pair], a[i], {b[0], b[1]});
        mma_half<is_same<T, BFloat16>>(sums[i][2 * pair + 1], a[i], {b[2], b[3]});
      }
    }
  }

  static TOLVA_DEVICE int position(int row, int column) {
    return C::x_along_rows ? column * Base::pitch + row : row * Base::pitch + column;
  }

  /// Puts the sums of 16 * `height` rows into the result.
  template <int height, int count, class Result>
  static TOLVA_DEVICE void put(const float (&sums)[height][count][4], const Result& result, int row,
                               int column, bool faulty) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 2 * height; ++i) {
#pragma unroll
      for (int j = 0; j < count; ++j) {
        result.template put<1, 2>(row + 8 * i + lane / 4, column + 8 * j + lane % 4 * 2, [&](int, int next) {
          return faulty ? poison<float>() : sums[i / 2][j][i % 2 * 2 + next];
        });
      }
    }
  }
};

}  // namespace tolva::detail::sparse
