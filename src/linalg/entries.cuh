// The entry-wise steps between the decompositions and the matrix products, as plain data.
#pragma once

#include "linalg/problem.cuh"

namespace tolva::detail::linalg {

/// Each names a struct that solver/formulas.cuh defines or includes, which says what it reads.
enum class Formula : unsigned char {
  identity,
  eigh_coupling,
  svd_coupling,
  divide_columns,
  weights,
  notes,
  probes,
  function_values,
  function_coupling,
  line_sizes,
  largest,
  scaled_copy,
  restored_values,
  restored_vectors,
  outcomes,
  anchors,
  phases,
  turned_columns,
  noise,
  masked,
  turned_ties,
  kept_part,
  exchanged_rows,
  product,  ///< first diag(diagonal) second. Only a GPU's chains have it: see gpu/chain_kernel.cuh.
};

/// On a GPU, so many consecutive steps on matrices of up to this side share a launch. In a larger batch the
/// launches matter less than einsum's better use of memory.
inline constexpr int most_links = 6;
inline constexpr int chained_side = 8;
inline constexpr Index chained_batch = 4096;

/// As MatrixFunction::Kind.
enum class Function : unsigned char { sqrt, inv_sqrt, log, exp, pow };

/// Singular vectors or eigenvectors as columns of `length` entries, and their gradient.
struct Basis {
  Strided vectors;
  Strided gradient;
  int length = 0;
};

/// The rows of Adjoint::notes.
enum class Note : unsigned char { size, outer, pull, reach, total_slope, steepness };

/// What the adjoint of a decomposition needs for values that are close: see solver/ties.cuh.
struct Adjoint {
  Basis left;
  Basis right;     ///< Empty for eigh.
  Strided folded;  ///< The left gradient with the share of the vectors that full factors add.
  int kept = 0;    ///< The gradients are zero from this column on.
  bool tall = false;
  bool polar = false;
  bool drop = false;

  // What has been worked out beforehand. Few values do without weights and all notes but two.
  Strided weights;  ///< For each row of the left vectors, and then of the right ones.
  Strided notes;    ///< For each value.
  Strided probes;

  // Each bound is relative to what its comment names.
  double near = 0;        ///< The largest value: a divisor that magnifies rounding enough to matter.
  double tie = 0;         ///< The entries that a value is made from: its noise.
  double rounding = 0;    ///< The terms of a numerator: their rounding.
  double invariance = 0;  ///< The vectors' gradient: a numerator that counts as 0 at a tie.
  double phase = 0;       ///< The same: a slope along an arbitrary choice that counts as 0.
  double resolution = 0;  ///< The same: the least numerator that has enough digits at a tie.
};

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
  Adjoint adjoint;

  /// What is no more than this, relative to the entries that an eigenvalue is made from, is rounding.
  double tolerance = 0;
  double asymmetry = 0;  ///< The same for the Hermitian part, relative to the largest entry.
  bool conjugate = false;
  bool conjugate_second = false;
  bool adds = false;  ///< Whether a product is added to `out`.
  bool best_effort = false;
  Reading reading = Reading::general;
  int length = 0;  ///< Of a line, for line_sizes, or of a product's sums.
  bool by_rows = false;
  bool from_end = false;  ///< Where anchors are looked for.
  bool sorted = true;     ///< Whether equal values are neighbours.
  double target = 1;      ///< The size that scaled_copy gives the largest entry, or a formula's factor.

  Function function = Function::sqrt;
  double power = 1;
  bool has_floor = false;
  double floor = 0;
  double at_floor = 0;  ///< The function of `floor`, which may be in a type's range when `floor` is not.

  int strip = 1;  ///< The rows that a GPU thread takes.
};

}  // namespace tolva::detail::linalg
