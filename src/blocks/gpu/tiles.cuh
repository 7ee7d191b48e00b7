// One tile of a target that is a matrix product. Its sums stay in registers through all of the pairs.
#pragma once

#include "blocks/gpu/walk.cuh"
#include "einsum/gpu/device/long_sum.cuh"
#include "gpu/device/fragments.cuh"
#include "gpu/device/pipeline.cuh"

namespace tolva::detail::blocks::on_gpu {

/// Starts the copies of a factor's lines from `line` and terms from `term` on, with zeros past their ends.
template <class T>
TOLVA_DEVICE void fetch_factor(const Params& params, const void* array, const FactorEntry& entry, int64 batch,
                               int64 line, int64 lines, int64 term, int64 terms, T* stage) {
  constexpr int depth = tile_depth(sizeof(T));
  constexpr int pitch = tile_pitch(sizeof(T));
  // Neighbouring threads go along whichever has neighbours in memory. Each repeats along the other.
  const bool along_terms =
      entry.lines.levels > 0 ? params.levels[entry.lines.first_level].stride != 1 : entry.lines.stride != 1;
  const int own = along_terms ? threadIdx.x % depth : threadIdx.x % tile_side;
  const int other = along_terms ? threadIdx.x / depth : threadIdx.x / tile_side;
  const int hop = along_terms ? block_threads / depth : block_threads / tile_side;
  const int64 own_position = (along_terms ? term : line) + own;
  const int64 position = (along_terms ? line : term) + other;
  const Walk walk = along_terms ? entry.lines : entry.terms;
  const bool is_inside = own_position < (along_terms ? terms : lines);
  const int64 left = is_inside ? (along_terms ? lines : terms) - position : 0;
  const int reach = left < tile_side ? int(left) : tile_side;

  const T* const first = static_cast<const T*>(array) + entry.offset;
  const int64 start = offset_at(params, entry.batch, batch) +
                      offset_at(params, along_terms ? entry.terms : entry.lines, own_position);
  T* const target = stage + (along_terms ? other * pitch + own : own * pitch + other);
  const int target_hop = along_terms ? hop * pitch : hop;
  const auto copy = [&](int repeat, int64 offset) {
    const bool exists = repeat * hop < reach;
    copy_async<sizeof(T)>(target + repeat * target_hop, exists ? first + offset : first, exists);
  };
  constexpr int repeats = tile_side * depth / block_threads;
  if (walk.levels == 0) {
    const int64 offset = start + position * walk.stride;
    const int64 stride = hop * walk.stride;
#pragma unroll
    for (int repeat = 0; repeat < repeats; ++repeat) copy(repeat, offset + repeat * stride);
  } else {
#pragma unroll 1
    for (int repeat = 0; repeat < repeats; ++repeat)
      copy(repeat, start + offset_at(params, walk, position + repeat * hop));
  }
}

/// A warp's quarter of the tile, with its sums where tensor cores keep them.
template <class T, bool on_tensor_cores>
struct Quarter {
  static constexpr int side = tile_side / 2;
  static constexpr int down = side / fragment::rows;
  static constexpr int across = side / fragment::columns;
  static constexpr int per_fragment = fragment::sums_per_lane;
  static constexpr int count = down * across * per_fragment;
  static constexpr int depth = tile_depth(sizeof(T));
  static constexpr int pitch = tile_pitch(sizeof(T));
  static_assert(block_threads == 4 * warp_size);

  const int lane = threadIdx.x % warp_size;
  const int top = threadIdx.x / warp_size / 2 * side;
  const int left = threadIdx.x / warp_size % 2 * side;
  T sums[count] = {};

  TOLVA_DEVICE int row(int sum) const {
    return fragment::sum_row(top + sum / (across * per_fragment) * fragment::rows, lane, sum % per_fragment);
  }
  TOLVA_DEVICE int column(int sum) const {
    return fragment::sum_column(left + sum / per_fragment % across * fragment::columns, lane,
                                sum % per_fragment);
  }

  TOLVA_DEVICE void add(const Params& params, const T* stage) {
    const auto a = [&](int line, int term) {
      return conjugate_if(params.conj_a, stage[line * pitch + term]);
    };
    const auto b = [&](int line, int term) {
      return conjugate_if(params.conj_b, stage[(tile_side + line) * pitch + term]);
    };
    if constexpr (on_tensor_cores) {
#pragma unroll(is_complex<T> ? 1 : depth)
      for (int term = 0; term < depth; term += fragment::double_depth) {
        T a_parts[down][2];
        T b_parts[across];
#pragma unroll
        for (int i = 0; i < down; ++i)
          fragment::load_double_a(a_parts[i], lane, top + i * fragment::rows, term, a);
#pragma unroll
        for (int j = 0; j < across; ++j)
          fragment::load_double_b(b_parts[j], lane, left + j * fragment::columns, term, b);
#pragma unroll
        for (int i = 0; i < down * across; ++i)
          multiply(sums + i * per_fragment, a_parts[i / across], b_parts[i % across]);
      }
    } else {
#pragma unroll(sizeof(T) == 4 ? 4 : 1)
      for (int term = 0; term < depth; ++term) {
#pragma unroll
        for (int sum = 0; sum < count; ++sum)
          sums[sum] = multiply_add(a(row(sum), term), b(column(sum), term), sums[sum]);
      }
    }
  }

  TOLVA_DEVICE static void multiply(double* sums, const double (&a)[2], double b) {
    double held[per_fragment] = {sums[0], sums[1], sums[2], sums[3]};
    mma_double(held, a, b);
#pragma unroll
    for (int item = 0; item < per_fragment; ++item) sums[item] = held[item];
  }

  TOLVA_DEVICE static void multiply(Complex<double>* sums, const Complex<double> (&a)[2], Complex<double> b) {
    double re[per_fragment] = {sums[0].re, sums[1].re, sums[2].re, sums[3].re};
    double im[per_fragment] = {sums[0].im, sums[1].im, sums[2].im, sums[3].im};
    const double a_re[2] = {a[0].re, a[1].re};
    const double a_im[2] = {a[0].im, a[1].im};
    mma_double(re, a_re, b.re);
    mma_double(im, a_re, b.im);
    mma_double(re, a_im, -b.im);
    mma_double(im, a_im, b.re);
#pragma unroll
    for (int item = 0; item < per_fragment; ++item) sums[item] = {re[item], im[item]};
  }
};

template <class T, int stages, bool on_tensor_cores>
TOLVA_DEVICE void sum_tile(const Params& params, const TargetEntry& target, int job) {
  using Sums = Quarter<T, on_tensor_cores>;
  constexpr int factor_size = tile_side * Sums::pitch;
  constexpr int steps_per_run = is_same<T, float> || is_same<T, Complex<float>> ? 16 : 0;
  const int across = int((target.column_count + tile_side - 1) / tile_side);
  const int down = int((target.row_count + tile_side - 1) / tile_side);
  const int64 column = int64{job % across} * tile_side;
  const int64 row = int64{job / across % down} * tile_side;
  const int batch = job / across / down;

  // The pipeline fetches the steps in order, so these can follow it from pair to pair.
  const PairEntry* pair = params.pairs + target.first_pair;
  int64 term = 0;
  const auto fetch = [&](int /*step*/, T* stage) {
    const int64 terms = pair->terms;
    fetch_factor(params, params.a, pair->a, batch, row, target.row_count, term, terms, stage);
    fetch_factor(params, params.b, pair->b, batch, column, target.column_count, term, terms,
                 stage + factor_size);
    term += Sums::depth;
    if (term < terms) return;
    term = 0;
    ++pair;
  };

  Sums quarter;
  const bool has_sums = row + quarter.top < target.row_count && column + quarter.left < target.column_count;
  TilePipeline<T, stages, 2 * factor_size> pipeline(reinterpret_cast<T*>(dynamic_shared()), target.steps);
  pipeline.template start<false>(fetch);
  device::einsum::sum_in_runs<Sums::count, steps_per_run, false>(quarter.sums, target.steps, [&](int step) {
    pipeline.advance(step, fetch, [&](const T* stage) {
      if (has_sums) quarter.add(params, stage);
    });
  });

  T* const out = start_of<T>(params, target) + offset_at(params, target.batch, batch);
  // A lane's sums lie in few rows and columns, so each of those is located once.
  int64 row_offsets[2 * Sums::down];
#pragma unroll
  for (int i = 0; i < 2 * Sums::down; ++i) {
    row_offsets[i] = offset_at(params, target.rows,
                               row + quarter.row(i / 2 * Sums::across * Sums::per_fragment + i % 2 * 2));
  }
#pragma unroll
  for (int j = 0; j < 2 * Sums::across; ++j) {
    const int in_first_row = j / 2 * Sums::per_fragment + j % 2;
    const int64 own_column = column + quarter.column(in_first_row);
    if (own_column >= target.column_count) continue;
    const int64 column_offset = offset_at(params, target.columns, own_column);
#pragma unroll
    for (int i = 0; i < 2 * Sums::down; ++i) {
      const int sum = in_first_row + i / 2 * Sums::across * Sums::per_fragment + i % 2 * 2;
      if (row + quarter.row(sum) < target.row_count) out[row_offsets[i] + column_offset] = quarter.sums[sum];
    }
  }
}

}  // namespace tolva::detail::blocks::on_gpu
