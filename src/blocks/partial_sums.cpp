#include "blocks/partial_sums.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>
#include <utility>

#include "core/numeric.hpp"

namespace tolva::detail::blocks {
namespace {

/// A larger target has enough elements to share out.
constexpr std::int64_t most_cut_elements = 4096;
constexpr std::int64_t least_part_terms = 1024;
constexpr double parts_in_a_pass = 2048;
constexpr std::size_t pairs_in_a_run = 128;

/// The pairs, with each that has more than `most_terms` cut along its longest summed mode.
std::vector<Pair> in_short_pairs(std::vector<Pair> pairs, std::int64_t most_terms) {
  std::vector<Pair> pieces;
  for (Pair& pair : pairs) {
    const std::int64_t terms = volume(pair.summed);
    if (terms <= most_terms) {
      pieces.push_back(std::move(pair));
      continue;
    }
    const auto longest = std::ranges::max_element(pair.summed, {}, &Mode::extent);
    const std::int64_t length = ceil_div(longest->extent, ceil_div(terms, most_terms));
    for (std::int64_t first = 0; first < longest->extent; first += length) {
      Pair& piece = pieces.emplace_back(pair);
      piece.a += first * longest->a;
      piece.b += first * longest->b;
      piece.summed[longest - pair.summed.begin()].extent = std::min(length, longest->extent - first);
    }
  }
  return pieces;
}

void make_row_major(std::vector<Mode>& modes, std::int64_t Mode::* member) {
  std::int64_t stride = 1;
  for (Mode& mode : std::views::reverse(modes)) mode.*member = std::exchange(stride, stride * mode.extent);
}

/// Appends the target's parts to `parts`, and leaves it as their sum.
void cut(Target& target, std::int64_t most_terms, std::size_t most_pairs, std::vector<Target>& parts,
         std::int64_t& used) {
  const std::int64_t elements = target.elements();
  Pair sum{.a = used, .free = target.free, .summed = {{.extent = 0, .a = elements}}};
  make_row_major(sum.free, &Mode::a);
  std::int64_t terms = most_terms;
  for (Pair& pair : in_short_pairs(std::move(target.pairs), most_terms)) {
    if (terms + volume(pair.summed) > most_terms || parts.back().pairs.size() == most_pairs) {
      make_row_major(parts.emplace_back(Target{used, true, target.free}).free, &Mode::out);
      used += elements;
      ++sum.summed[0].extent;
      terms = 0;
    }
    terms += volume(pair.summed);
    make_row_major(pair.free, &Mode::out);
    parts.back().pairs.push_back(std::move(pair));
  }
  target.pairs = {std::move(sum)};
}

}  // namespace

PartialSums cut_long_sums(Pass& pass, double least_work) {
  double work = 0;
  for (const Target& target : pass.targets) work += target.multiply_adds();
  const double part_work = std::max(least_work, work / parts_in_a_pass);

  PartialSums sums{.total = {.dtype = pass.dtype, .inputs = 1, .adds_partials = true}};
  std::vector<Target> written;
  for (Target& target : pass.targets) {
    const std::int64_t terms = target.terms();
    const std::int64_t share =
        std::max<std::int64_t>(least_part_terms, std::llround(part_work) / target.elements());
    const bool is_long = target.elements() <= most_cut_elements && terms > 2 * share;
    const std::size_t run =
        std::max(pairs_in_a_run, static_cast<std::size_t>(std::sqrt(target.pairs.size())));
    if (is_long || target.pairs.size() > 2 * run) {
      cut(target, is_long ? share : terms, run, written, sums.elements);
      sums.total.targets.push_back(std::move(target));
    } else {
      written.push_back(std::move(target));
    }
  }
  pass.targets = std::move(written);
  return sums;
}

}  // namespace tolva::detail::blocks
