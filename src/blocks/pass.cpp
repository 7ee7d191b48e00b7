#include "blocks/pass.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "core/cancel.hpp"

namespace tolva::detail::blocks {
namespace {

/// A side with the array that holds it, and the member of a Mode that takes its strides.
struct Held {
  std::size_t term;
  const TensorView* array;
  std::int64_t Mode::* stride;
};

/// The axes before the last, along which the arrays broadcast.
std::vector<Mode> batch_modes(const std::vector<Held>& arrays) {
  const Dims& shape = arrays[0].array->shape;
  std::vector<Mode> modes(shape.size() - 1);
  for (const Held& held : arrays) {
    const std::size_t missing = shape.size() - held.array->shape.size();
    for (std::size_t axis = missing; axis < modes.size(); ++axis) {
      modes[axis].extent = shape[axis];
      if (held.array->shape[axis - missing] > 1)
        modes[axis].*held.stride = held.array->strides[axis - missing];
    }
  }
  return modes;
}

/// `arrays` begins with the result, whose labels are therefore the first to be seen.
Pair pair_of(const Pairing& pairing, std::size_t meeting, const std::vector<Held>& arrays,
             const std::vector<Mode>& batch) {
  std::vector<int> labels;
  std::vector<Mode> modes;
  std::array<std::int64_t, 3> offsets{};
  std::ptrdiff_t free_count = 0;
  for (std::size_t place = 0; place < arrays.size(); ++place) {
    const Held& held = arrays[place];
    const Side& side = pairing.sides()[held.term];
    const Block& block = side.blocks[pairing.meeting(meeting)[held.term]];
    const std::int64_t step = held.array->strides.back();
    offsets[place] = block.offset * step;
    for (std::size_t axis = 0; axis < side.labels.size(); ++axis) {
      if (block.shape[axis] == 1) continue;
      const auto index = std::ranges::find(labels, side.labels[axis]) - labels.begin();
      if (index == std::ssize(labels)) {
        labels.push_back(side.labels[axis]);
        modes.push_back({.extent = block.shape[axis]});
      }
      modes[index].*held.stride += block.strides[axis] * step;
    }
    if (place == 0) free_count = std::ssize(modes);
  }
  Pair pair{offsets[1], offsets[2], batch, {modes.begin() + free_count, modes.end()}};
  pair.free.insert(pair.free.end(), modes.begin(), modes.begin() + free_count);
  std::ranges::stable_sort(pair.free, std::greater(), [](const Mode& mode) { return std::abs(mode.out); });
  return pair;
}

}  // namespace

std::int64_t volume(const std::vector<Mode>& modes) {
  std::int64_t product = 1;
  for (const Mode& mode : modes) product *= mode.extent;
  return product;
}

std::int64_t Target::elements() const { return volume(free); }

std::int64_t Target::terms() const {
  std::int64_t sum = 0;
  for (const Pair& pair : pairs) sum += volume(pair.summed);
  return sum;
}

Pass product_pass(const Pairing& pairing, std::size_t result, Views operands, const TensorView& out) {
  std::vector<Held> arrays = {{result, &out, &Mode::out}};
  for (std::size_t index = 0; index < operands.size(); ++index)
    arrays.push_back(
        {index < result ? index : index + 1, &operands[index], index == 0 ? &Mode::a : &Mode::b});
  std::vector<Mode> batch = batch_modes(arrays);
  std::erase_if(batch, [](const Mode& mode) { return mode.extent == 1; });

  const bool has_conjugates = is_complex(out.dtype);
  Pass pass{.dtype = out.dtype,
            .inputs = static_cast<int>(operands.size()),
            .conj_a = has_conjugates && operands[0].conj,
            .conj_b = has_conjugates && operands.size() > 1 && operands[1].conj};
  const std::vector<Block>& written = pairing.sides()[result].blocks;
  pass.targets.resize(written.size());
  for (std::size_t meeting = 0; meeting < pairing.meeting_count(); ++meeting) {
    stop_if_cancelled();
    const int number = pairing.meeting(meeting)[result];
    Target& target = pass.targets[number];
    target.pairs.push_back(pair_of(pairing, meeting, arrays, batch));
    if (target.pairs.size() > 1) continue;
    target.offset = written[number].offset * out.strides.back();
    for (const Mode& mode : target.pairs[0].free)
      target.free.push_back({.extent = mode.extent, .out = mode.out});
  }
  std::erase_if(pass.targets, [](const Target& target) { return target.pairs.empty(); });
  return pass;
}

}  // namespace tolva::detail::blocks
