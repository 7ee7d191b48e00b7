// The operations funmh and expmh_scaled: any function of the eigenvalues, real or complex.
#include <cmath>
#include <complex>

#include "core/layout.hpp"
#include "core/message.hpp"
#include "kernel/ops.hpp"
#include "linalg/composed/composed.hpp"
#include "op/differentiate.hpp"
#include "op/views.hpp"

namespace tolva::detail::linalg {
namespace {

/// A real array, or a complex one from its two parts.
Value joined(const Values& parts, DType real) {
  const auto narrow = [&](const Value& part) { return part ? cast(part, real) : part; };
  return narrow(parts[0]) +
         (parts.size() > 1 ? scale(narrow(parts[1]), std::complex<double>(0, 1)) : Value());
}

/// The inner node of Lobatto's rule of four points. No symmetry or period of f fits it, as one would a
/// midpoint.
constexpr double inner_node = 0.27639320225002103;

/// (f(x) - f(y)) / (x - y) cancels for close values, and a rule of quadrature on f' is wrong for distant ones
/// and across a kink or a jump. The rule is taken where f' is nearly straight and the two agree to within the
/// rounding of f. That may be far more than the last digit of f, as in exp(x) - 1, so it is judged from the
/// terms of f's Taylor series and from its size over the whole spectrum. The rule is also taken where f
/// changes too little for a quotient.
constexpr std::string_view divided_difference = R"(
    double gap = x - other, divisor = gap == 0 ? 1 : gap, rise = f - other_f, turn = other_slope - slope;
    double rule = (slope + other_slope + 5 * (inner + other_inner)) / 12;
    double bend = abs(inner - slope - node * turn) + abs(other_inner - other_slope + node * turn);
    double miss = abs(rule * gap - rise), size = abs(f) + abs(other_f), curved = abs(x * turn / divisor);
    double steepness = abs(slope) + abs(other_slope) + abs(inner) + abs(other_inner);
    double allowed = 1e-10 * (size + abs(x * rule)) + 1e-13 * (all_f + abs(rule) + abs(x) * curved);
    double is_straight = bend <= 5e-6 * steepness + 1e-13 * (all_slopes + curved) && miss <= allowed;
    double is_level = miss <= 1e-15 * size && steepness * abs(gap) <= 1e-6 * size;
    y = gap == 0 || (allowed < 1e300 && (is_straight || is_level)) ? rule + (rise - rise) : rise / divisor;)";

/// v f(w) v^H, from the Hermitian matrix, w, v and the further arguments of f, which have the rank of w.
class Mapped final : public FunctionOfFactors {
 public:
  explicit Mapped(const Fields& fields)
      : FunctionOfFactors("linalg_mapped"), function_(fields.get<Op>("function")) {}

  Values vjp(const Primal& primal, const Values& gradients, const Flags& wanted) const override {
    const Values& operands = primal.operands;
    const Value& v = operands[2];
    const Value rotated = matmul(adjoint_of(v), gradients[0], v);
    const Primal inner = applied(operands[1], operands);
    const Value diagonal = cast(diagonal_of(rotated), promote(rotated.dtype(), DType::float64));
    Values seeds = {real(diagonal)};
    if (inner.results.size() > 1) seeds.push_back(imag(diagonal));
    Flags of_arguments(wanted.begin() + 2, wanted.end());
    of_arguments[0] = false;
    Values found = op::pull_back(function_, inner, seeds, of_arguments);
    found.insert(found.begin(),
                 {matmul(v, times_entries(rotated, conj(slopes(operands))), adjoint_of(v)), {}});
    return found;
  }

  Values jvp(const Primal& primal, const Values& tangents) const override {
    const Values& operands = primal.operands;
    const Value& v = operands[2];
    Values of_arguments(tangents.begin() + 2, tangents.end());
    of_arguments[0] = {};
    const Value moved = joined(op::push_forward(function_, applied(operands[1], operands), of_arguments),
                               operands[1].dtype());
    const Value rotated = matmul(adjoint_of(v), tangents[0], v);
    return {(moved ? through(v, moved) : moved) +
            (rotated ? matmul(v, times_entries(rotated, slopes(operands)), adjoint_of(v)) : rotated)};
  }

 private:
  std::size_t least_operands() const override { return 3; }

  Value value(const Values& operands) const override {
    return through(operands[2], joined(applied(operands[1], operands).results, operands[1].dtype()));
  }

  static Value through(const Value& v, const Value& values) {
    return contract("...ik,...k,...jk->...ij", {v, values, conj(v)});
  }

  /// The call of f in double precision, at points that have one axis or two after the batch.
  Primal applied(const Value& points, const Values& operands) const {
    Values inputs = {cast(points, DType::float64)};
    for (const Value& argument : std::span(operands).subspan(3))
      inputs.push_back(points.rank() > argument.rank() ? as_column(argument) : argument);
    Values outputs = call(function_, inputs);
    if (outputs.empty() || outputs.size() > 2) {
      fail<ValueError>("funmh: f must have one output, or two for a complex value, but has ", outputs.size());
    }
    return {inputs, outputs};
  }

  Values derivatives(const Primal& inner) const {
    const Value& points = inner.operands[0];
    Values ones(inner.operands.size());
    ones[0] = full(points, points.shape(), DType::float64, 1);
    Values found = op::push_forward(function_, inner, ones);
    for (Value& slope : found) slope = slope ? slope : full(points, points.shape(), DType::float64, 0);
    return found;
  }

  /// The divided differences of f between all pairs of values.
  Value slopes(const Values& operands) const {
    const Value w = cast(operands[1], DType::float64);
    const Primal ends = applied(w, operands);
    const Values at_ends = derivatives(ends);
    const Values between =
        derivatives(applied(scale(as_row(w), 1 - inner_node) + scale(as_column(w), inner_node), operands));
    const auto total_size = [](const Value& x) {
      return total_of(
          kernel::apply_source("y = abs(x) < 1e290 ? abs(x) : 0;", {{"x", as_row(stop_gradient(x))}}));
    };
    Values parts;
    for (std::size_t part = 0; part < at_ends.size(); ++part) {
      parts.push_back(kernel::apply_source(divided_difference, {{"x", as_row(w)},
                                                                {"other", as_column(w)},
                                                                {"f", as_row(ends.results[part])},
                                                                {"other_f", as_column(ends.results[part])},
                                                                {"slope", as_row(at_ends[part])},
                                                                {"other_slope", as_column(at_ends[part])},
                                                                {"inner", between[part]},
                                                                {"other_inner", transpose_of(between[part])},
                                                                {"all_f", total_size(ends.results[part])},
                                                                {"all_slopes", total_size(at_ends[part])},
                                                                {"node", number(w, inner_node)}}));
    }
    return joined(parts, operands[1].dtype());
  }

  Op function_;
};

/// exp(scale * max(x, floor)), in which no number is text that a GPU would compile again for.
Op scaled_exponential(const Fields& fields) {
  const auto imaginary = fields.get<std::optional<double>>("imag");
  const std::vector<double> numbers = {fields.get("real", 1.0), imaginary.value_or(0),
                                       fields.get("floor", std::numeric_limits<double>::lowest())};
  if (!std::isfinite(numbers[0]) || !std::isfinite(numbers[1]))
    fail<ValueError>("expmh: scale must be finite");
  if (!std::isfinite(numbers[2])) fail<ValueError>("expmh: floor must be finite but is ", numbers[2]);
  using Names = std::vector<std::string>;
  const Op kernel(
      "elementwise",
      {{"source", concat("double w = x < lowest ? lowest : x, size = exp(re * w);",
                         imaginary ? "y = size * cos(im * w); z = size * sin(im * w);" : "y = size;")},
       {"inputs", Names{"x", "re", "im", "lowest"}},
       {"outputs", imaginary ? Names{"y", "z"} : Names{"y"}}});
  return kernel.with_numbers({1, 2, 3}, numbers);
}

class AnyFunction final : public ComposedOperation {
 public:
  AnyFunction(const Fields& fields, bool is_exponential)
      : ComposedOperation(is_exponential ? "expmh" : "funmh"),
        function_(is_exponential ? scaled_exponential(fields) : fields.get<Op>("function")) {}

  std::optional<Values> expand(const Values& operands, const Flags& /*followed*/) const override {
    if (operands.empty()) check_operand_count(name(), 0, 1);
    check_square("a", operands[0].spec());
    const Value a = widened(operands[0]);
    // Halving first keeps the largest numbers in range.
    const Value hermitian = scale(a, 0.5) + scale(adjoint_of(a), 0.5);
    const Values pairs = call(Op("eigh"), {hermitian});
    Values inner = {hermitian, pairs[0], times_entries(pairs[1], health_of(operands[0], pairs[0]))};
    const Dims batch = batch_with(a.shape(), {});
    for (const Value& argument : std::span(operands).subspan(1)) {
      if (is_complex(argument.dtype())) fail<TypeError>(name(), ": the arguments of f must be real");
      if (op::broadcast_shapes(name(), batch, argument.shape()) != batch) {
        fail<ValueError>(name(), ": an argument of f must broadcast to the batch, ", format_dims(batch),
                         ", but has shape ", format_dims(argument.shape()));
      }
      inner.push_back(as_column(add_axes(argument, 0, a.rank() - 2 - argument.rank())));
    }
    check_pointwise(inner);
    return Values{rounded_as(call(Op("linalg_mapped", {{"function", function_}}), inner)[0], operands[0])};
  }

 private:
  /// Divided differences are those of a function of one eigenvalue. `inner` has the operands of Mapped.
  void check_pointwise(const Values& inner) const {
    Specs specs = {inner[1].spec()};
    for (const Value& argument : std::span(inner).subspan(3)) specs.push_back(argument.spec());
    const Modes modes = function_.modes(specs);
    if (modes.labels[modes.operands[0].back()].kind != Modes::Kind::divisible)
      fail<ValueError>(name(), ": f must be a function of one eigenvalue but has a reduction");
  }

  /// 1, or NaN if an eigenvalue has overflowed or the Hermitian part is only the rounding in the matrix.
  static Value health_of(const Value& a, const Value& w) {
    const Value wide = cast(stop_gradient(a), promote(a.dtype(), DType::float64));
    const Value values = as_row(cast(stop_gradient(w), DType::float64));
    const double rounding = 4 * epsilon_of(w.dtype()) + epsilon_of(a.dtype()) / 2;
    return cast(kernel::apply_source(
                    "y = whole > 0 && part <= share * min(whole, 1e308) ? sqrt(-1 - part) : 1 + zero;",
                    {{"whole", real(total_of(times_entries(wide, conj(wide))))},
                     {"part", total_of(times_entries(values, values))},
                     {"zero", total_of(values - values)},  // NOLINT(misc-redundant-expression)
                     {"share", number(a, rounding * rounding)}}),
                w.dtype());
  }

  Op function_;
};

const Registration<Mapped> mapped_name("linalg_mapped");
const Registration<AnyFunction, false> funmh_name("funmh");
const Registration<AnyFunction, true> expmh_scaled_name("expmh_scaled");

}  // namespace
}  // namespace tolva::detail::linalg
