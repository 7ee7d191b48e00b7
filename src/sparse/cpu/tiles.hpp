// Moves between the strided operands of a product and the dense tiles that kernels work on.
#pragma once

#include <array>
#include <cstddef>

#include "sparse/backend.hpp"
#include "sparse/cpu/move.hpp"

namespace tolva::detail::sparse {

/// A rectangle of an operand, and how far apart its rows are in a tile. Columns are adjacent there.
struct Window {
  std::int64_t first_row;
  std::int64_t rows;
  std::int64_t first_column;
  std::int64_t columns;
  std::int64_t pitch;
};

/// The most rows of a product with a vector, and the most bytes of any tile of results.
inline constexpr std::int64_t vector_tile_rows = 1024;
inline constexpr std::size_t tile_bytes = vector_tile_rows * sizeof(std::complex<double>);

class TileMover {
 public:
  explicit TileMover(const Product& product);

  /// The elements between an operand's start and the top of a column.
  std::int64_t column_offset(const Strided& operand, std::int64_t column) const;

  void pack_x(const Window& window, void* tile) const;

  /// Adds the bias, applies the epilogue and stores into `out`. The tile is overwritten.
  void finish(const Window& window, void* tile) const;

 private:
  void move(const Strided& operand, DType type, const Mover& mover, bool into_tile, const Window& window,
            void* tile) const;
  void add_bias(const Window& window, void* tile) const;
  void apply_epilogue(const Window& window, void* tile) const;

  const Product& product_;
  DType sum_type_;
  Mover widen_;
  Mover narrow_;
};

}  // namespace tolva::detail::sparse
