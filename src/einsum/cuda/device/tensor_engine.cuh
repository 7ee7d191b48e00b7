// The direct kernel's products on tensor cores: each warp holds a grid of 16x8 tiles.
//
// Config::Lane is the type of the tiles. With float, half types multiply as they are and float32 as TF32.
// With double, any floating type is widened, and a complex product is four real ones.
#pragma once

#include "einsum/cuda/device/direct.cuh"

namespace tolva::device::einsum {

template <class Config>
class TensorEngine {
  using Type = typename Config::Type;
  using Lane = typename Config::Lane;
  using A = typename Config::A;
  using B = typename Config::B;
  static constexpr int rows = Config::row_repeats;
  static constexpr int columns = Config::column_repeats;
  static constexpr int parts = is_complex<Type> ? 2 : 1;

 public:
  TOLVA_DEVICE bool active() const {
    return Config::batches * Config::row_workers * Config::column_workers * 32 == Config::threads ||
           worker_.batch < Config::batches;
  }

  TOLVA_DEVICE void accumulate(const Type* stage) {
#pragma unroll Config::depth_unroll
    for (int depth = 0; depth < Config::depth; depth += Config::depth_run) {
      if constexpr (is_half<Type>) {
        add_half(stage, depth);
      } else if constexpr (is_same<Lane, double>) {
        add_double(stage, depth);
      } else {
        add_tf32(stage, depth);
      }
    }
  }

  /// Calls `visit(batch, row, column, sums)` for runs of Config::staged_run adjacent columns.
  template <class Visit>
  TOLVA_DEVICE void each_run(const Visit& visit) const {
    using Sum = typename Config::Sum;
#pragma unroll
    for (int row = 0; row < rows; ++row) {
#pragma unroll
      for (int column = 0; column < columns; ++column) {
#pragma unroll
        for (int first = 0; first < 4; first += Config::staged_run) {
          const auto& tile = sums_[row][column];
          Pack<Sum, Config::staged_run> run;
#pragma unroll
          for (int item = 0; item < Config::staged_run; ++item) {
            if constexpr (parts == 2) {
              run[item] = convert<Sum>(Complex<Lane>{tile[0][first + item], tile[1][first + item]});
            } else {
              run[item] = convert<Sum>(tile[0][first + item]);
            }
          }
          visit(worker_.batch, first_row(row) + lane_ / 4 + first / 2 * 8,
                first_column(column) + lane_ % 4 * 2 + first % 2, run);
        }
      }
    }
  }

 private:
  TOLVA_DEVICE int first_row(int tile) const { return (worker_.row * rows + tile) * 16; }
  TOLVA_DEVICE int first_column(int tile) const { return (worker_.column * columns + tile) * 8; }

  /// The element that lane (g, t) holds of the 8x4 block at (line, depth).
  template <class Input, class To>
  TOLVA_DEVICE To element(const Type* stage, int line, int depth) const {
    return value_of<To, typename Input::Of>(
        stage[Input::index(worker_.batch, line + lane_ / 4, depth + lane_ % 4)]);
  }

  /// This lane's row of the 8x8 block at (line, depth), for load_matrices().
  template <class Input>
  TOLVA_DEVICE const Type* block_row(const Type* stage, int line, int depth) const {
    return stage + (Input::depth_major ? Input::index(worker_.batch, line + lane_ % 8, depth)
                                       : Input::index(worker_.batch, line, depth + lane_ % 8));
  }

  TOLVA_DEVICE void add_half(const Type* stage, int depth) {
    const int low = lane_ / 8 % 2 * 8;
    const int high = lane_ / 16 * 8;
    unsigned b[columns][2];
#pragma unroll
    for (int column = 0; column + 1 < columns; column += 2) {
      unsigned pair[4];
      load_matrices<!B::depth_major>(pair, block_row<B>(stage, first_column(column) + high, depth + low));
#pragma unroll
      for (int item = 0; item < 4; ++item) b[column + item / 2][item % 2] = pair[item];
    }
    if constexpr (columns % 2 == 1) {
      load_matrices<!B::depth_major>(b[columns - 1],
                                     block_row<B>(stage, first_column(columns - 1), depth + low));
    }
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      unsigned a[4];
      load_matrices<!A::depth_major>(a, block_row<A>(stage, first_row(row) + low, depth + high));
#pragma unroll
      for (int column = 0; column < columns; ++column) {
        mma_half<is_same<Type, BFloat16>>(sums_[row][column][0], a, b[column]);
      }
    }
  }

  TOLVA_DEVICE void add_tf32(const Type* stage, int depth) {
    unsigned b[columns][2];
#pragma unroll
    for (int item = 0; item < 2 * columns; ++item) {
      b[item / 2][item % 2] = to_tf32(element<B, float>(stage, first_column(item / 2), depth + item % 2 * 4));
    }
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      unsigned a[4];
#pragma unroll
      for (int item = 0; item < 4; ++item) {
        a[item] = to_tf32(element<A, float>(stage, first_row(row) + item % 2 * 8, depth + item / 2 * 4));
      }
#pragma unroll
      for (int column = 0; column < columns; ++column) mma_tf32(sums_[row][column][0], a, b[column]);
    }
  }

  TOLVA_DEVICE void add_double(const Type* stage, int depth) {
    using Wide = Conditional<parts == 2, Complex<double>, double>;
    Wide b[columns];
#pragma unroll
    for (int column = 0; column < columns; ++column)
      b[column] = element<B, Wide>(stage, first_column(column), depth);
#pragma unroll
    for (int row = 0; row < rows; ++row) {
      const Wide a[2] = {element<A, Wide>(stage, first_row(row), depth),
                         element<A, Wide>(stage, first_row(row) + 8, depth)};
#pragma unroll
      for (int column = 0; column < columns; ++column) {
        auto& tile = sums_[row][column];
        if constexpr (parts == 2) {
          const double re[2] = {a[0].re, a[1].re};
          const double im[2] = {a[0].im, a[1].im};
          mma_double(tile[0], re, b[column].re);
          mma_double(tile[1], re, b[column].im);
          mma_double(tile[0], im, -b[column].im);
          mma_double(tile[1], im, b[column].re);
        } else {
          mma_double(tile[0], a, b[column]);
        }
      }
    }
  }

  Worker<Config> worker_{threadIdx.x / 32};
  int lane_ = int(threadIdx.x % 32);
  Lane sums_[rows][columns][parts][4] = {};
};

}  // namespace tolva::device::einsum
