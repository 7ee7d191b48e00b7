// Searches for the tiles that the cost model likes best.
#pragma once

#include <vector>

#include "einsum/cpu/schedule.hpp"

namespace tolva::detail::einsum::on_cpu {

class TileSearch {
 public:
  /// `chain` lists the axes that may be cut into vectors.
  TileSearch(Schedule& schedule, Order chain);

  /// Starts from one register tile, and keeps doubling the axis that gains most.
  void grow();
  /// Tries smaller steps, and trading one axis for another.
  void polish();

 private:
  struct Change {
    int axis = -1;
    Index tile = 0;
  };

  Index larger(int axis, double factor) const;
  Index smaller(int axis, double factor) const;
  Order frontier() const;
  void seed(const Order& order, Index wanted);
  void consider(Change first, Change second);
  bool take_best();

  Schedule* schedule_;
  Axes* axes_;
  Order chain_;
  std::vector<std::vector<Index>> ladders_;  ///< The tiles worth trying for each axis, ascending.
  double cycles_ = 0;
  std::array<Change, 2> best_;
};

/// Joins tiles into the blocks that threads take.
void choose_blocks(Schedule& schedule);

}  // namespace tolva::detail::einsum::on_cpu
