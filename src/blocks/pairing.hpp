// Where the blocks of a product lie, and which of them meet.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "tolva/fields.hpp"

namespace tolva::detail::blocks {

/// A strided view into a flat array.
struct Block {
  std::int64_t offset = 0;
  Dims shape;
  Dims strides;
};

/// One of the arrays of a product: a factor or the result.
struct Side {
  std::vector<int> labels;
  std::int64_t size = 0;
  std::vector<Block> blocks;
};

/// It has two or three sides and favours none, so a gradient is the same pairing with another result.
class Pairing {
 public:
  /// Reads and checks `terms`, `sizes`, `blocks` and `meetings`.
  explicit Pairing(const Fields& fields);

  Fields fields() const;

  const std::vector<Side>& sides() const { return sides_; }
  std::size_t meeting_count() const { return meetings_.size() / sides_.size(); }
  /// The number of a block for each side.
  std::span<const int> meeting(std::size_t index) const {
    return std::span(meetings_).subspan(index * sides_.size(), sides_.size());
  }

 private:
  void check_meeting(std::size_t index) const;

  std::vector<Side> sides_;
  std::vector<int> meetings_;
};

}  // namespace tolva::detail::blocks
