// Where a thread's part of a row lies in each tensor, and where it is kept. kernel/gpu/row_variant.hpp has
// the terms.
#pragma once

#include "kernel/gpu/position.cuh"

namespace tolva::device::kernel {

/// Filled word by word in kernel/gpu/launch.cpp. A tile is the rows of one block, and lies within one line.
template <class Shape>
struct RowArguments {
  int64
      sweep;  ///< Over rows in pieces, the level of reductions that this launch is for, or 0 for the results.
  int64 steps;
  int64 length;
  int64 line;
  uint64 tiles_of_line;
  uint64 tiles;
  int64 piece_length;  ///< The length of a row, unless that is in pieces.
  uint64 pieces;
  int64 parts;  ///< Where in scratch memory the pieces leave their parts of the reductions.
  uint64 extents[Shape::outer_rank];
  struct {
    int64 time;
    int64 modes[Shape::outer_rank];
    int64 column;
  } strides[Shape::layouts];
  /// Scratch memory comes last.
  union {
    void* data;
    typename Shape::Real scalar;
  } ports[Shape::ports + (Shape::scratch_rows > 0 || Shape::in_pieces ? 1 : 0)];
};

/// A pack whose lanes all have one value.
template <class T>
struct Repeated {
  T value;

  template <class Real>
  TOLVA_DEVICE Real get(int) const {
    return convert<Real>(value);
  }
};

template <class Shape>
class RowPosition;

/// A thread's part of a row that is read: all of it in registers, or else the way to it.
template <class Shape, class T, Access access, bool is_held = (Shape::packs > 0)>
struct Source {
  Stored<T, Shape::lanes> packs[Shape::packs];

  TOLVA_DEVICE void open(const RowPosition<Shape>& at, const T* row, int64 stride) {
#pragma unroll
    for (int p = 0; p < Shape::packs; ++p) packs[p] = at.template load_from<T, access>(row, stride, p);
  }
  TOLVA_DEVICE Stored<T, Shape::lanes> pack(const RowPosition<Shape>&, int p) const { return packs[p]; }
};

template <class Shape, class T, Access access>
  requires(access != Access::repeated)
struct Source<Shape, T, access, false> {
  const T* first;
  int64 column_stride;

  TOLVA_DEVICE void open(const RowPosition<Shape>&, const T* row, int64 stride) {
    first = row;
    column_stride = stride;
  }
  TOLVA_DEVICE Stored<T, Shape::lanes> pack(const RowPosition<Shape>& at, int p) const {
    return at.template load_from<T, access>(first, column_stride, p);
  }
};

template <class Shape, class T, bool is_held>
struct Source<Shape, T, Access::repeated, is_held> {
  Repeated<T> all;

  TOLVA_DEVICE void open(const RowPosition<Shape>&, const T* row, int64) { all.value = *row; }
  TOLVA_DEVICE Repeated<T> pack(const RowPosition<Shape>&, int) const { return all; }
};

/// A thread's part of a row that lasts from step to step: in registers, or else in scratch memory.
template <class Shape, bool in_registers = (Shape::packs > 0)>
struct Held {
  using Values = Pack<typename Shape::Real, Shape::lanes>;
  Values packs[Shape::packs];

  TOLVA_DEVICE void place(const RowPosition<Shape>&, int) {}
  TOLVA_DEVICE Values& operator[](int p) { return packs[p]; }
  TOLVA_DEVICE const Values& operator[](int p) const { return packs[p]; }
};

template <class Shape>
struct Held<Shape, false> {
  using Values = Pack<typename Shape::Real, Shape::lanes>;
  Values* first;

  TOLVA_DEVICE void place(const RowPosition<Shape>& at, int row) { first = at.scratch(row); }
  TOLVA_DEVICE Values& operator[](int p) const { return first[int64{p} * Shape::block]; }
};

/// All threads of a block take part in its reductions. One without a row or a pack reads another and stores
/// nothing.
template <class Shape>
class RowPosition {
  using Real = typename Shape::Real;
  using Values = Pack<Real, Shape::lanes>;
  static constexpr int lanes = Shape::lanes;
  static constexpr int team = Shape::team;
  static constexpr int rows = Shape::block / team;

 public:
  TOLVA_DEVICE RowPosition(const RowArguments<Shape>& arguments, uint64 tile)
      : arguments_(arguments), tile_(tile) {
    if constexpr (Shape::in_pieces) {
      piece_ = tile % arguments.pieces;
      tile /= arguments.pieces;
    }
    const uint64 line = Shape::groups > 0 ? tile / arguments.tiles_of_line : 0;
    const int64 within = int64(tile - line * arguments.tiles_of_line) * rows + threadIdx.x / team;
    is_active_ = within < arguments.line;
    uint64 rest = line * arguments.line + (is_active_ ? within : arguments.line - 1);
#pragma unroll
    for (int layout = 0; layout < Shape::layouts; ++layout) offsets_[layout] = 0;
#pragma unroll
    for (int mode = Shape::outer_rank - 1; mode >= 0; --mode) {
      const uint64 outer = mode == 0 ? 0 : rest / arguments.extents[mode];
      const auto at = int64(rest - outer * arguments.extents[mode]);
#pragma unroll
      for (int layout = 0; layout < Shape::layouts; ++layout)
        offsets_[layout] += at * arguments.strides[layout].modes[mode];
      rest = outer;
    }
  }

  TOLVA_DEVICE int64 sweep() const { return Shape::in_pieces ? arguments_.sweep : 0; }
  TOLVA_DEVICE int64 steps() const { return arguments_.steps; }
  TOLVA_DEVICE Real scalar(int port) const { return arguments_.ports[port].scalar; }
  TOLVA_DEVICE int packs() const {
    return Shape::packs > 0 ? Shape::packs
                            : int((arguments_.piece_length + team * lanes - 1) / (team * lanes));
  }
  TOLVA_DEVICE bool has(int p) const {
    return !Shape::ragged || (!Shape::in_pieces && p + 1 < packs()) || column(p) < arguments_.length;
  }
  TOLVA_DEVICE bool is_first(int p, int lane) const { return column(p) + lane == 0; }

  TOLVA_DEVICE void leave_part(int reduction, Real part) const {
    if (threadIdx.x == 0) parts(reduction)[tile_] = part;
  }

  /// A row has no more pieces than a block has threads.
  template <class Reduction>
  TOLVA_DEVICE void add_parts(int reduction, Reduction& total) const {
    const bool counts = threadIdx.x < arguments_.pieces;
    total.add(counts, parts(reduction)[tile_ - piece_ + (counts ? threadIdx.x : 0)]);
  }

  TOLVA_DEVICE Values* scratch(int row) const {
    const int64 slab = int64{blockIdx.x} * Shape::scratch_rows + row;
    return static_cast<Values*>(arguments_.ports[Shape::ports].data) + slab * packs() * Shape::block +
           threadIdx.x;
  }

  template <class T, Access access>
  TOLVA_DEVICE Source<Shape, T, access> source(int port, int layout, int64 time) const {
    Source<Shape, T, access> opened;
    opened.open(*this, address<T>(port, layout, time), arguments_.strides[layout].column);
    return opened;
  }

  template <class T, Access access>
  TOLVA_DEVICE Stored<T, lanes> load(int port, int layout, int64 time, int p) const {
    return load_from<T, access>(address<T>(port, layout, time), arguments_.strides[layout].column, p);
  }

  template <class T, Access access>
  TOLVA_DEVICE Stored<T, lanes> load_from(const T* row, int64 stride, int p) const {
    const int64 first = has(p) ? column(p) : 0;
    if (access == Access::packed && lanes > 1) return *reinterpret_cast<const Stored<T, lanes>*>(row + first);
    Pack<T, lanes> items;
#pragma unroll
    for (int lane = 0; lane < lanes; ++lane) items[lane] = row[(first + lane) * stride];
    return Stored<T, lanes>::of(items);
  }

  /// Access::repeated stands for a narrow tensor.
  template <class T, Access access>
  TOLVA_DEVICE void store(int port, int layout, int64 time, int p, const Values& values) const {
    if (!is_active_ || !has(p)) return;
    T* row = address<T>(port, layout, time);
    if constexpr (access == Access::repeated) {
      if (is_first(p, 0)) *row = convert<T>(values[0]);
    } else if constexpr (access == Access::packed && lanes > 1) {
      const auto stored = Stored<T, lanes>::of(values);
      store_pack(reinterpret_cast<typename Stored<T, lanes>::Item*>(row + column(p)), stored.items);
    } else {
#pragma unroll
      for (int lane = 0; lane < lanes; ++lane)
        row[(column(p) + lane) * arguments_.strides[layout].column] = convert<T>(values[lane]);
    }
  }

  TOLVA_DEVICE void add_to_group(int group, int64 time, int p, const Values& values) const {
    waiting(group,
            int(time) & (Shape::group_steps - 1))[(threadIdx.x / team * Shape::packs + p) * team + member()] =
        is_active_ ? values : Values{};
  }

  /// Stores the sum of the block's rows for each step that waits, of which `time` is the first.
  TOLVA_DEVICE void sum_group(int group, int port, int layout, int64 time) const {
    constexpr int width = Shape::packs * team * lanes;
#pragma unroll 1
    for (int index = threadIdx.x; index < Shape::group_steps * width; index += Shape::block) {
      const int step = index / width;
      const int at = index % width;
      if (time + step >= steps() || at >= arguments_.length) continue;
      const Values* terms = waiting(group, step) + at / lanes;
      Real parts[4] = {};
#pragma unroll
      for (int row = 0; row < rows; ++row) parts[row % 4] += terms[row * (width / lanes)][at % lanes];
      Real* sums =
          static_cast<Real*>(arguments_.ports[port].data) + (time + step) * arguments_.strides[layout].time;
      sums[tile_ * arguments_.length + at] = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    }
  }

 private:
  TOLVA_DEVICE static int member() { return threadIdx.x % team; }
  TOLVA_DEVICE int64 column(int p) const {
    return (int64{p} * team + member()) * lanes + (Shape::in_pieces ? piece_ * arguments_.piece_length : 0);
  }

  TOLVA_DEVICE Real* parts(int reduction) const {
    return static_cast<Real*>(arguments_.ports[Shape::ports].data) + arguments_.parts +
           reduction * arguments_.tiles;
  }

  TOLVA_DEVICE static Values* waiting(int group, int step) {
    // One more team's worth puts the steps that a warp sums at once in different banks.
    constexpr int size = Shape::block * Shape::packs + (team * lanes < warp_size ? team * Shape::packs : 0);
    __shared__ Values values[Shape::groups * Shape::group_steps * size];
    return values + (group * Shape::group_steps + step) * size;
  }

  template <class T>
  TOLVA_DEVICE T* address(int port, int layout, int64 time) const {
    return static_cast<T*>(arguments_.ports[port].data) + offsets_[layout] +
           time * arguments_.strides[layout].time;
  }

  const RowArguments<Shape>& arguments_;
  uint64 tile_;
  int64 piece_ = 0;
  bool is_active_;
  int64 offsets_[Shape::layouts];
};

}  // namespace tolva::device::kernel
