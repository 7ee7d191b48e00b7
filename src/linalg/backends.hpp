// What each device offers: tolva's own solver, a vendor's for large matrices, and the entry-wise steps.
#pragma once

#include "linalg/call.hpp"
#include "linalg/triangular/outline.hpp"

namespace tolva::detail::linalg {

void solve_on_cpu(const Problem& problem, Types types);
void solve_on_gpu(Call& call, const Problem& problem, Types types);

/// Whether one task is the best way. If not, the matrices are cut into panels and blocks.
bool suits_cpu(const Outline& outline, DType type);
bool suits_gpu(const Outline& outline, DType type, int device);

void perform_on_cpu(Call& call, const Task& task);
void perform_on_gpu(Call& call, const Task& task);

void write_on_cpu(const Entries& entries, DType type);
Call::Step entries_on_gpu(Entries entries, DType type, int device);
/// One launch for up to `most_links` steps, whose matrices have at most `chained_side` rows and columns.
Call::Step chain_on_gpu(const std::vector<Entries>& links, DType type, int device);

/// Dense column-major matrices of a safe size, for a vendor's solver, which overwrites `a`.
struct DenseProblem {
  int rows = 0;
  int columns = 0;
  bool hermitian = false;
  bool vectors = false;
  bool full = false;
  Stack a;  ///< Becomes the eigenvectors.
  Stack values;
  Stack left;
  Stack right;   ///< v^H from LAPACK and v from cuSOLVER.
  Stack status;  ///< An int32 that is 0 on success.
};

/// The start of one matrix, or null.
inline void* at(const Stack& stack, std::int64_t matrix) {
  if (stack.data == nullptr) return nullptr;
  return static_cast<std::byte*>(stack.data) + matrix * stack.strides[0] * item_size(stack.dtype);
}

/// A matrix's spread is its largest entry over that of its smallest row or column that is not zero. Up to
/// this spread a vendor's solver loses at most a few digits of a small value, whose error can grow with its
/// square.
inline double most_spread(DType type) { return real_type(type) == DType::float32 ? 0x1p5 : 0x1p10; }
/// Up to this one, double precision leaves a small value about six digits.
inline constexpr double most_spread_in_double = 0x1p16;

/// Whether the vendor's solver is at hand and the faster one for the problem.
bool prefers_lapack(const Problem& problem, DType type);
bool prefers_cusolver(const Problem& problem, DType type, int device);

void solve_by_lapack(const DenseProblem& dense);
/// The call must be one that acts at once.
void solve_by_cusolver(Call& call, const DenseProblem& dense);

}  // namespace tolva::detail::linalg
