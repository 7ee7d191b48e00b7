// Lays out a schedule's buffers, and lists the offsets that lead the micro-kernels through a tile.
#pragma once

#include <optional>
#include <vector>

#include "einsum/cpu/schedule.hpp"

namespace tolva::detail::einsum::on_cpu {

/// A tile of `a` or `b`, or a block of sums, as the micro-kernels address it: in place or in a buffer.
struct TileLayout {
  std::vector<Index> strides;  ///< In bytes, by axis. An operand read as vectors ignores those of the chain.
  Index pitch = 0;             ///< From one of its vectors to the next.
  std::size_t buffer_bytes = 0;
};

TileLayout lay_out(const Schedule& schedule, int tensor);

/// Fills the buffer of `operand`'s layout from `tensor`, which is that operand or one of its factors.
Gather packer(const Schedule& schedule, const TileLayout& layout, int operand, int tensor);

/// A table for each Role, and for each set of its ragged axes that may be at their short last tile.
class TileTables {
 public:
  TileTables(const Schedule& schedule, const std::array<TileLayout, 3>& layouts);

  /// Points the job at the tables for a tile of these sizes.
  void select(const Index* sizes, ProductJob& job) const;

 private:
  struct Ragged {
    int axis;
    Index tile;
  };
  struct Table {
    std::vector<Panel> panels;
    std::vector<Segment> segments;
    std::vector<Row> rows;  ///< Followed by padding, which the kernels may read.
    std::vector<Term> terms;
    Index whole_terms = 0;
    int tail_lanes = 0;
    std::vector<Batch> batches;
  };
  class Builder;

  const Table& table(Role role, const Index* sizes) const;

  std::array<std::vector<Ragged>, 4> ragged_;
  std::array<std::vector<Table>, 4> tables_;
};

}  // namespace tolva::detail::einsum::on_cpu
