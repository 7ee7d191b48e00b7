#include "blocks/pairing.hpp"

#include <algorithm>
#include <utility>

#include "core/held_bytes.hpp"
#include "core/layout.hpp"
#include "core/message.hpp"

namespace tolva::detail::blocks {
namespace {

bool lies_within(const Block& block, std::int64_t size) {
  std::int64_t last = block.offset;
  for (std::size_t axis = 0; axis < block.shape.size(); ++axis) {
    std::int64_t reach = 0;
    if (__builtin_mul_overflow(block.shape[axis] - 1, block.strides[axis], &reach) ||
        __builtin_add_overflow(last, reach, &last)) {
      return false;
    }
  }
  return last < size;
}

Block read_block(const Dims& row, const Side& side, std::size_t term) {
  const auto refuse = [&](const auto&... rule) {
    fail<ValueError>("block_product: block ", side.blocks.size(), " of term ", term, " ", rule...,
                     ", but is ", format_dims(row));
  };
  const auto rank = std::ssize(side.labels);
  if (std::ssize(row) != 1 + rank && std::ssize(row) != 1 + 2 * rank)
    refuse("must be an offset, ", rank, " extents and perhaps as many strides");
  if (row[0] < 0 || std::any_of(row.begin() + 1, row.end(), [](std::int64_t value) { return value < 1; }))
    refuse("must have an offset of 0 or more, and extents and strides of 1 or more");
  Block block{row[0], Dims(row.begin() + 1, row.begin() + 1 + rank), Dims(row.begin() + 1 + rank, row.end())};
  const bool fits = element_count("block_product", block.shape) <= side.size;
  if (fits && block.strides.empty()) block.strides = contiguous_strides(block.shape);
  if (!fits || !lies_within(block, side.size)) refuse("must lie within ", side.size, " elements");
  return block;
}

}  // namespace

Pairing::Pairing(const Fields& fields) : meetings_(fields.get<std::vector<int>>("meetings")) {
  const auto terms = fields.get<std::vector<std::vector<int>>>("terms");
  const auto sizes = fields.get<Dims>("sizes");
  const auto rows = fields.get<std::vector<std::vector<Dims>>>("blocks");
  if (terms.size() < 2 || terms.size() > 3 || sizes.size() != terms.size() || rows.size() != terms.size())
    fail<ValueError>("block_product: there must be 2 or 3 terms, each with a size and a list of blocks");
  if (meetings_.size() % terms.size() != 0)
    fail<ValueError>("block_product: each meeting must name ", terms.size(), " blocks");
  for (std::size_t term = 0; term < terms.size(); ++term) {
    if (sizes[term] < 0 || terms[term].size() > max_rank)
      fail<ValueError>("block_product: a term has at most ", max_rank, " labels and a size of 0 or more");
    Side& side = sides_.emplace_back(Side{terms[term], sizes[term]});
    for (const Dims& row : rows[term]) side.blocks.push_back(read_block(row, side, term));
    count_as_held(side.blocks);
    for (const Block& block : side.blocks) count_as_held(block.shape, block.strides);
  }
  for (std::size_t index = 0; index < meeting_count(); ++index) check_meeting(index);
  count_as_held(meetings_);
}

void Pairing::check_meeting(std::size_t index) const {
  using Extent = std::pair<int, std::int64_t>;
  std::vector<Extent> known;
  for (std::size_t term = 0; term < sides_.size(); ++term) {
    const Side& side = sides_[term];
    const int number = meeting(index)[term];
    if (number < 0 || number >= std::ssize(side.blocks))
      fail<ValueError>("block_product: meeting ", index, " names block ", number, ", which term ", term,
                       " lacks");
    for (std::size_t axis = 0; axis < side.labels.size(); ++axis) {
      const Extent own{side.labels[axis], side.blocks[number].shape[axis]};
      const auto other = std::ranges::find(known, own.first, &Extent::first);
      if (other == known.end()) {
        known.push_back(own);
      } else if (*other != own) {
        fail<ValueError>("block_product: label ", own.first, " has extent ", other->second, " in meeting ",
                         index, ", but ", own.second, " in block ", number, " of term ", term);
      }
    }
  }
}

Fields Pairing::fields() const {
  std::vector<std::vector<int>> terms;
  Dims sizes;
  std::vector<std::vector<Dims>> rows;
  for (const Side& side : sides_) {
    terms.push_back(side.labels);
    sizes.push_back(side.size);
    rows.emplace_back();
    for (const Block& block : side.blocks) {
      Dims& row = rows.back().emplace_back(1, block.offset);
      row.insert(row.end(), block.shape.begin(), block.shape.end());
      if (block.strides != contiguous_strides(block.shape))
        row.insert(row.end(), block.strides.begin(), block.strides.end());
    }
  }
  Fields fields;
  fields.set("terms", terms).set("sizes", sizes).set("blocks", rows).set("meetings", meetings_);
  return fields;
}

}  // namespace tolva::detail::blocks
