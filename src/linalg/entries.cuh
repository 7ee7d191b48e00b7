// The entry-wise steps between the decompositions and the matrix products, as plain data.
#pragma once

#include "linalg/problem.cuh"

namespace tolva::detail::linalg {

/// Each names a struct of solver/formulas.cuh, which says what it reads.
enum class Formula : unsigned char {
  identity,
  eigh_coupling,
  svd_coupling,
  divide_columns,
  function_values,
  function_coupling,
  line_sizes,
  largest,
  scaled_copy,
  restored_values,
  restored_vectors,
  outcomes,
};

/// As MatrixFunction::Kind.
enum class Function : unsigned char { sqrt, inv_sqrt, log, exp, pow };

/// out[b, i, j] = formula(b, i, j). An operand that is null is zero.
struct Entries {
  Formula formula = Formula::identity;
  Index batch = 0;
  int rows = 0;
  int columns = 0;
  Strided out;

  Strided values;  ///< `count` real numbers for each matrix.
  int count = 0;
  Strided first;
  Strided second;
  Strided diagonal;
  int kept = 0;  ///< `first`, `second` and `diagonal` of an SVD's adjoint are zero from this column on.

  /// What is no more than this, relative to the largest value, is rounding.
  double tolerance = 0;
  bool tall = false;
  bool polar = false;
  bool conjugate = false;
  bool best_effort = false;
  Reading reading = Reading::general;
  int length = 0;  ///< Of a line, for line_sizes.
  bool by_rows = false;

  Function function = Function::sqrt;
  double power = 1;
  bool has_floor = false;
  double floor = 0;

  int strip = 1;  ///< The rows that a GPU thread takes.
};

}  // namespace tolva::detail::linalg
