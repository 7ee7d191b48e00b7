#include "einsum/basic.hpp"

#include <algorithm>
#include <array>
#include <numeric>

#include "core/layout.hpp"
#include "core/message.hpp"

namespace tolva {
namespace {

using detail::fail;

std::vector<Label> counting(Label first, int count) {
  std::vector<Label> labels(count);
  std::iota(labels.begin(), labels.end(), first);
  return labels;
}

/// The axes counted from 0.
std::vector<Label> checked_axes(const char* operation, const char* role, std::span<const int> axes,
                                int rank) {
  std::vector<Label> modes;
  for (const int axis : axes) {
    if (axis < -rank || axis >= rank) {
      fail<ValueError>(operation, ": axis ", axis, " is out of range for ", role, ", which has ", rank,
                       " modes");
    }
    const int mode = axis < 0 ? axis + rank : axis;
    if (std::ranges::count(modes, mode) > 0)
      fail<ValueError>(operation, ": axis ", mode, " of ", role, " is repeated");
    modes.push_back(mode);
  }
  return modes;
}

}  // namespace

void tensordot(const TensorView& a, const TensorView& b, std::span<const int> axes_a,
               std::span<const int> axes_b, const TensorView& out, const Context& context) {
  if (axes_a.size() != axes_b.size()) {
    fail<ValueError>("tensordot: the lists of axes must be equally long but have ", axes_a.size(), " and ",
                     axes_b.size());
  }
  const std::vector<Label> modes_a = checked_axes("tensordot", "a", axes_a, a.rank());
  const std::vector<Label> modes_b = checked_axes("tensordot", "b", axes_b, b.rank());
  std::vector<Label> labels_b = counting(a.rank(), b.rank());
  for (std::size_t pair = 0; pair < modes_a.size(); ++pair) {
    if (a.shape[modes_a[pair]] != b.shape[modes_b[pair]]) {
      fail<ValueError>("tensordot: axis ", modes_a[pair], " of a has extent ", a.shape[modes_a[pair]],
                       " but axis ", modes_b[pair], " of b has ", b.shape[modes_b[pair]]);
    }
    labels_b[modes_b[pair]] = modes_a[pair];
  }
  einsum(Equation({counting(0, a.rank()), labels_b}, std::nullopt), std::array{a, b}, out, 1, 0, {}, context);
}

void transpose(const TensorView& a, std::span<const int> axes, const TensorView& out,
               const Context& context) {
  if (std::ssize(axes) != a.rank()) {
    fail<ValueError>("transpose: an array of ", a.rank(), " modes needs as many axes but got ", axes.size());
  }
  const Equation equation({counting(0, a.rank())}, checked_axes("transpose", "a", axes, a.rank()));
  einsum(equation, std::span(&a, 1), out, 1, 0, {}, context);
}

namespace detail::einsum {

void copy(const TensorView& source, const TensorView& target, const Context& context, Scalar alpha,
          Scalar beta) {
  static const auto* const equation = new Equation("...->...");
  TensorView spread = source;
  const int missing = std::max(target.rank() - source.rank(), 0);
  spread.shape.insert(spread.shape.begin(), missing, 1);
  spread.strides.insert(spread.strides.begin(), missing, 0);
  for (int mode = 0; mode < target.rank(); ++mode) {
    if (spread.shape[mode] != 1) continue;
    spread.shape[mode] = target.shape[mode];
    spread.strides[mode] = 0;
  }
  tolva::einsum(*equation, std::span(&spread, 1), target, alpha, beta, {.dtype = target.dtype}, context);
}

void matmul(const TensorView& a, const TensorView& b, const TensorView& out, const Context& context,
            Scalar alpha, Scalar beta) {
  static const auto* const equation = new Equation("...ik,...kj->...ij");
  tolva::einsum(*equation, std::array{a, b}, out, alpha, beta, {}, context);
}

TensorView adjoint(TensorView matrices) {
  const int last = matrices.rank() - 1;
  std::swap(matrices.shape[last], matrices.shape[last - 1]);
  std::swap(matrices.strides[last], matrices.strides[last - 1]);
  matrices.conj = !matrices.conj;
  return matrices;
}

}  // namespace detail::einsum
}  // namespace tolva
