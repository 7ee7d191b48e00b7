#include "einsum/problem.hpp"

#include <algorithm>
#include <unordered_map>

#include "core/layout.hpp"
#include "core/message.hpp"
#include "einsum/equation.hpp"

namespace tolva::detail::einsum {
namespace {

void check_operands(std::span<const TensorView> operands) {
  for (std::size_t index = 0; index < operands.size(); ++index) {
    check_view("einsum", "operand " + std::to_string(index), operands[index]);
    if (operands[index].device != operands[0].device) {
      fail<ValueError>("einsum: operands must share a device but operand 0 is on ", operands[0].device,
                       " and operand ", index, " on ", operands[index].device);
    }
  }
}

/// Extent 1 broadcasts between operands, but not along a diagonal.
void check_diagonals(const Equation& equation, std::size_t operand, const Dims& shape) {
  const std::vector<Label>& term = equation.inputs[operand];
  for (std::size_t mode = 0; mode < term.size(); ++mode) {
    const auto first = std::ranges::find(term, term[mode]) - term.begin();
    if (shape[first] != shape[mode]) {
      fail<ValueError>("einsum: label '", label_name(equation, term[mode]), "' is repeated in operand ",
                       operand, " with extents ", shape[first], " and ", shape[mode]);
    }
  }
}

}  // namespace

Problem make_problem(const Equation& equation, std::span<const TensorView> operands) {
  std::vector<int> ranks;
  for (const TensorView& operand : operands) ranks.push_back(operand.rank());
  const Equation resolved = equation.resolve(ranks);
  check_operands(operands);

  Problem problem;
  std::unordered_map<Label, int> numbers;
  std::vector<std::size_t> sources;  // The operand that each label's extent came from.
  for (std::size_t operand = 0; operand < operands.size(); ++operand) {
    const Dims& shape = operands[operand].shape;
    check_diagonals(resolved, operand, shape);
    Labels& labels = problem.inputs.emplace_back();
    for (const Label label : resolved.inputs[operand]) {
      const std::int64_t extent = shape[labels.size()];
      const auto [entry, is_new] = numbers.try_emplace(label, static_cast<int>(numbers.size()));
      const int number = entry->second;
      if (is_new) {
        problem.extents.push_back(extent);
        problem.names.push_back(label_name(resolved, label));
        sources.push_back(operand);
      } else if (problem.extents[number] == 1) {
        problem.extents[number] = extent;
        sources[number] = operand;
      } else if (extent != 1 && extent != problem.extents[number]) {
        const bool named = std::ranges::count(equation.inputs[operand], label) > 0;
        fail<ValueError>(
            "einsum: ", named ? "label '" + problem.names[number] + "'" : "a mode of the ellipsis",
            " has extent ", problem.extents[number], " in operand ", sources[number], " but ", extent,
            " in operand ", operand);
      }
      labels.push_back(number);
    }
  }
  for (const Label label : resolved.output.value_or(std::vector<Label>{})) {
    problem.output.push_back(numbers.at(label));
    problem.shape.push_back(problem.extents[problem.output.back()]);
  }
  element_count("einsum", problem.shape);
  return problem;
}

DType computation_type(std::span<const TensorView> operands, const EinsumOptions& options) {
  if (!options.dtype) {
    // Widest kind first, as NumPy does: int8, uint8 and float16 give float16 in any order.
    DType type = std::ranges::max(operands, {}, &TensorView::dtype).dtype;
    for (const TensorView& operand : operands) type = promote(type, operand.dtype);
    return type;
  }
  if (*options.dtype > DType::complex128) {
    fail<TypeError>("einsum: dtype has the unknown type number ", static_cast<int>(*options.dtype));
  }
  for (std::size_t index = 0; index < operands.size(); ++index) {
    if (!can_cast(operands[index].dtype, *options.dtype)) {
      fail<TypeError>("einsum: operand ", index, " cannot be cast from ", operands[index].dtype, " to dtype ",
                      *options.dtype, " by the same_kind rule");
    }
  }
  return *options.dtype;
}

TensorView outline_of_result(const Equation& equation, std::span<const TensorView> operands,
                             const EinsumOptions& options) {
  const Dims shape = make_problem(equation, operands).shape;
  return {nullptr, computation_type(operands, options), operands.front().device, shape,
          contiguous_strides(shape)};
}

}  // namespace tolva::detail::einsum
