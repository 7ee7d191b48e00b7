// An equation checked against its operands' shapes.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "tolva/einsum.hpp"

namespace tolva::detail::einsum {

/// Inside the planner, labels are numbered from 0 without gaps.
using Labels = std::vector<int>;

struct Problem {
  std::vector<Labels> inputs;  ///< The label of each mode of each operand.
  Labels output;
  Dims extents;  ///< Of each label, after broadcasting.
  Dims shape;    ///< Of the result.
  std::vector<std::string> names;
};

Problem make_problem(const Equation& equation, std::span<const TensorView> operands);

/// The type of the computation, once it is known that every operand casts to it.
DType computation_type(std::span<const TensorView> operands, const EinsumOptions& options);

/// A new row-major result, without memory.
TensorView outline_of_result(const Equation& equation, std::span<const TensorView> operands,
                             const EinsumOptions& options);

}  // namespace tolva::detail::einsum
