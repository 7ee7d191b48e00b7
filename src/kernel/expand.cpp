#include "kernel/expand.hpp"

#include <algorithm>
#include <limits>
#include <numbers>

namespace tolva::detail::kernel {
namespace {

class Expander {
 public:
  explicit Expander(Graph& graph) : graph_(graph) {}

  Id operator()(const Node& node) {
    const auto [a, b, c] = node.in;
    switch (node.op) {
      case Opcode::with_slope:
      case Opcode::detach:
      case Opcode::zero_absorbs:
        return a;
      case Opcode::clamp:
        return make(Opcode::min, make(Opcode::max, a, b), c);
      case Opcode::softplus:
        return make(Opcode::log1p, make(Opcode::exp, a));
      case Opcode::erf_slope:
        return times(make(Opcode::exp, make(Opcode::negate, times(a, a))),
                     number(2 * std::numbers::inv_sqrtpi));
      case Opcode::atan2_slope:
        return over_squares(a, b);
      case Opcode::pow:
        return power(a, b);
      case Opcode::pow_slope: {
        const int orders = static_cast<int>(graph_[c].value);
        return power_slope(a, b, orders % by_exponent, orders / by_exponent);
      }
      default:
        return graph_.make(node);
    }
  }

 private:
  /// b / (a^2 + b^2), in units of the larger operand, so that the squares stay in range.
  Id over_squares(Id a, Id b) {
    const Id size_of_a = make(Opcode::abs, a);
    const Id unit = make(Opcode::max, size_of_a, make(Opcode::abs, b));
    const Id x = make(Opcode::divide, a, unit);
    const Id y = make(Opcode::divide, b, unit);
    const Id squares = make(Opcode::multiply_add, x, x, times(y, y));
    const Id slope = make(Opcode::divide, make(Opcode::divide, y, squares), unit);
    const Id is_far = make(Opcode::equal, unit, number(std::numeric_limits<double>::infinity()));
    const Id is_flat = make(Opcode::either, graph_.is_false(unit), is_far);
    return make(Opcode::select, is_flat, number(0), slope);
  }

  /// Graph::make() leaves -2 alone, since the derivative of this quotient would leave the range too early.
  Id power(Id base, Id exponent) {
    if (!graph_.is_constant(exponent, -2)) return make(Opcode::pow, base, exponent);
    return make(Opcode::divide, number(1), times(base, base));
  }

  /// a^b derived k times by a and m times by b is a^(b - k) times a polynomial in log(a). A coefficient or
  /// a power that is 0 outweighs an infinite factor.
  Id power_slope(Id a, Id b, int k, int m) {
    const std::vector<Id> coefficients = falling_factorial(b, k, m);
    Id polynomial = coefficients[0];
    double binomial = 1;
    for (int j = 1; j <= m; ++j) {
      binomial = binomial * (m - j + 1) / j;
      polynomial = absorbing(polynomial, make(Opcode::log, a));
      if (j <= k) polynomial = make(Opcode::add, polynomial, times(number(binomial), coefficients[j]));
    }
    const Id slope = absorbing(polynomial, lowered_power(a, b, k));
    if (k > 0) return slope;
    // At the jump of 0^b, as in torch.
    return make(Opcode::select, make(Opcode::either, a, b), slope, number(0));
  }

  /// b (b - 1) ... (b - k + 1), and its derivatives up to the order m that are not 0.
  std::vector<Id> falling_factorial(Id b, int k, int m) {
    std::vector<Id> derivatives = {number(1)};
    for (int i = 0; i < k; ++i) {
      const Id factor = make(Opcode::subtract, b, number(i));
      if (i < m) derivatives.push_back(times(number(i + 1), derivatives[i]));
      for (int j = std::min(i, m); j >= 0; --j) {
        derivatives[j] = times(derivatives[j], factor);
        if (j > 0) derivatives[j] = make(Opcode::add, derivatives[j], times(number(j), derivatives[j - 1]));
      }
    }
    return derivatives;
  }

  /// a^(b - k)
  Id lowered_power(Id a, Id b, int k) {
    const Id exponent = make(Opcode::subtract, b, number(k));
    if (graph_.is_constant(exponent, -3)) return make(Opcode::divide, power(a, number(-2)), a);
    const Id result = power(a, exponent);
    if (k % 2 == 0 || graph_.is_constant(exponent)) return result;
    // A huge b is even and stays so when k is taken from it, which would lose the sign of a negative base.
    const Id was_rounded = make(Opcode::not_equal, make(Opcode::subtract, b, exponent), number(k));
    const Id loses_sign = make(Opcode::both, make(Opcode::less, a, number(0)), was_rounded);
    return make(Opcode::select, loses_sign, make(Opcode::negate, result), result);
  }

  Id absorbing(Id a, Id b) {
    const bool is_plain = graph_.is_constant(a) && !graph_.is_constant(a, 0);
    return make(is_plain ? Opcode::multiply : Opcode::limit_multiply, a, b);
  }

  Id make(Opcode op, Id a, Id b = no_node, Id c = no_node) { return graph_.make(op, a, b, c); }
  Id number(double value) { return graph_.constant(value); }
  Id times(Id a, Id b) { return make(Opcode::multiply, a, b); }

  Graph& graph_;
};

}  // namespace

Id expand(Graph& graph, const Node& node) { return Expander(graph)(node); }

std::array<Id, 2> reciprocal_factors(Graph& graph, Id divisor) {
  const Id one = graph.constant(1);
  const Id size = graph.make(Opcode::abs, divisor);
  const Id is_tiny = graph.make(Opcode::less, size, graph.constant(0x1p-100));
  const Id scale = graph.make(Opcode::select, is_tiny, graph.constant(0x1p64), one);
  return {graph.make(Opcode::divide, one, graph.make(Opcode::multiply, divisor, scale)), scale};
}

}  // namespace tolva::detail::kernel
