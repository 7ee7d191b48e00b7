#include "linalg/decompose.hpp"

#include <cmath>
#include <utility>

#include "core/message.hpp"
#include "linalg/backends.hpp"
#include "tolva/linalg.hpp"

namespace tolva::detail::linalg {
namespace {

void solve_by_vendor(Call& call, const Problem& problem, Stack a, const Factors& factors) {
  const int m = problem.rows;
  const int n = problem.columns;
  if (a.dtype != call.type()) {
    const Stack narrow = std::exchange(a, call.temporary(m, n));
    call.copy(narrow, a);
  }
  DenseProblem dense{m,
                     n,
                     problem.reading != Reading::general,
                     problem.left.data != nullptr,
                     problem.full,
                     call.temporary(n, m),
                     call.temporary(1, n, call.real())};
  dense.status = call.temporary(1, 1, DType::int32);
  // cuSOLVER's polar method needs room for the vectors even when they are not wanted.
  if (!dense.hermitian && (dense.vectors || call.device().is_cuda())) {
    dense.left = call.temporary(problem.full ? m : n, m);
    dense.right = call.temporary(n, n);
  }

  // A CPU thread wants to walk along memory, and GPU threads to stand side by side in it.
  const bool by_rows = (std::abs(a.strides[2]) < std::abs(a.strides[1])) != call.device().is_cuda();
  const Stack lines = call.temporary(1, by_rows ? m : n, call.real());
  const Stack sizes = call.temporary(1, 1, call.real());
  Entries before{.formula = Formula::line_sizes,
                 .first = strided(a),
                 .conjugate = a.conj,
                 .reading = problem.reading,
                 .length = by_rows ? n : m,
                 .by_rows = by_rows};
  call.write(before, std::nullopt, lines);
  call.write({.formula = Formula::largest}, lines, sizes);
  before.formula = Formula::scaled_copy;
  call.write(before, sizes, dense.a);

  if (call.device().is_cuda()) {
    solve_by_cusolver(call, dense);
  } else {
    solve_by_lapack(dense);
  }

  const auto restore = [&](Formula formula, const Stack& source, const std::optional<Stack>& target) {
    if (!target) return;
    const DType type = accumulator_type(target->dtype);
    const bool direct = !is_half(target->dtype);
    const Stack wide = direct ? *target : call.temporary(target->shape[1], target->shape[2], type);
    call.write({.formula = formula,
                .first = strided(source),
                .second = strided(dense.status),
                .diagonal = strided(source),
                .conjugate = source.conj,
                .best_effort = problem.best_effort},
               sizes, wide);
    if (!direct) call.copy(wide, *target);
  };
  restore(Formula::restored_values, dense.values, factors.values);
  restore(Formula::outcomes, dense.values, factors.info);
  if (!dense.vectors) return;
  restore(Formula::restored_vectors, transposed(dense.hermitian ? dense.a : dense.left), factors.left);
  if (dense.hermitian) return;
  const Stack column_major = transposed(dense.right);
  restore(Formula::restored_vectors, call.device().is_cuda() ? adjoint(column_major) : column_major,
          factors.right);
}

Problem read_settings(std::string_view operation, Reading reading, double tol, int max_sweeps) {
  if (!(tol >= 0) || std::isinf(tol)) {
    fail<ValueError>(operation, ": tol must be finite and not negative but is ", tol);
  }
  if (max_sweeps < 0) fail<ValueError>(operation, ": max_sweeps must not be negative but is ", max_sweeps);
  return {.max_sweeps = max_sweeps, .tol = tol, .reading = reading};
}

/// The solver stores in the input's own type if every result has it, and else in the type it computes in.
DType stored_type(const TensorView& a, std::initializer_list<const TensorView*> results) {
  for (const TensorView* result : results) {
    if (result != nullptr && real_type(result->dtype) != real_type(a.dtype)) return accumulator_type(a.dtype);
  }
  return a.dtype;
}

void run_eigh(std::string_view operation, const TensorView& a, const TensorView& w, const TensorView* v,
              const TensorView* info, const tolva::linalg::EighOptions& options, const Context& context) {
  Call call(operation, "a", a, context);
  const std::int64_t n = call.square_size("a", a);
  Problem settings = read_settings(operation, Reading::lower, options.tol, options.max_sweeps);
  settings.sort = options.sort;
  const DType type = stored_type(a, {&w, v});
  const Stack input = call.input("a", a, {n, n}, a.dtype);
  Factors factors{call.output("w", w, {n}, real_type(type))};
  if (v != nullptr) factors.left = call.output("v", *v, {n, n}, type);
  if (info != nullptr) factors.info = call.output("info", *info, {}, DType::int32);
  decompose(call, options.uplo == tolva::linalg::Triangle::upper ? adjoint(input) : input, factors, settings);
  call.finish();
}

tolva::linalg::SvdShapes shapes_of(std::string_view operation, const TensorView& a,
                                   const tolva::linalg::SvdOptions& options) {
  check_matrices(operation, "a", a);
  const std::int64_t m = a.shape.end()[-2];
  const std::int64_t n = a.shape.back();
  const std::int64_t kept = options.rank.value_or(std::min(m, n));
  if (kept < 0 || kept > std::min(m, n)) {
    fail<ValueError>(operation, ": rank must be from 0 to ", std::min(m, n), " for shape ",
                     format_dims(a.shape), " but is ", kept);
  }
  const bool full = options.full_matrices && !options.rank;
  tolva::linalg::SvdShapes shapes{a.shape, {a.shape.begin(), a.shape.end() - 1}, a.shape};
  shapes.u.back() = full ? m : kept;
  shapes.s.back() = kept;
  shapes.vh.end()[-2] = full ? n : kept;
  return shapes;
}

void run_svd(std::string_view operation, const TensorView& a, const TensorView* u, const TensorView& s,
             const TensorView* vh, const TensorView* info, const tolva::linalg::SvdOptions& options,
             const Context& context) {
  const tolva::linalg::SvdShapes shapes = shapes_of(operation, a, options);
  Call call(operation, "a", a, context);
  const std::int64_t m = a.shape.end()[-2];
  const std::int64_t n = a.shape.back();
  const Problem settings = read_settings(operation, Reading::general, options.tol, options.max_sweeps);
  const DType type = stored_type(a, {u, &s, vh});
  const Stack input = call.input("a", a, {m, n}, a.dtype);
  Factors factors{call.output("s", s, {shapes.s.back()}, real_type(type))};
  if (u != nullptr) {
    factors.left = call.output("u", *u, {m, shapes.u.back()}, type);
    factors.right = call.output("vh", *vh, {shapes.vh.end()[-2], n}, type);
  }
  if (info != nullptr) factors.info = call.output("info", *info, {}, DType::int32);
  decompose(call, input, factors, settings);
  call.finish();
}

}  // namespace

void decompose(Call& call, Stack a, Factors factors, Problem settings) {
  if (call.batch() == 0) return;
  if (a.shape[1] < a.shape[2]) {
    a = transposed(a);
    std::swap(factors.left, factors.right);
    if (factors.left) factors.left = transposed(*factors.left);
    if (factors.right) factors.right = transposed(*factors.right);
  }
  if (a.shape[2] == 0) {
    if (factors.info) call.write({.formula = Formula::outcomes}, std::nullopt, *factors.info);
    if (!factors.left) return;
    const Stack identity = call.temporary(factors.left->shape[1], factors.left->shape[2]);
    call.write({.formula = Formula::identity}, std::nullopt, identity);
    return call.copy(identity, *factors.left);
  }

  Problem& problem = settings;
  problem.batch = call.batch();
  problem.rows = static_cast<int>(a.shape[1]);
  problem.columns = static_cast<int>(a.shape[2]);
  problem.kept = static_cast<int>(factors.values.shape[2]);
  problem.conjugate = a.conj;
  problem.full = factors.left && factors.left->shape[2] > problem.columns;
  problem.best_effort = factors.info.has_value();
  problem.a = strided(a);
  problem.values = strided(factors.values);
  problem.left = strided(factors.left);
  problem.right = strided(factors.right);
  problem.info = strided(factors.info);

  const bool on_gpu = call.device().is_cuda();
  // Only our own solver knows the determinants of its factors.
  if (!problem.proper && (on_gpu ? prefers_cusolver(problem, call.type(), call.stream())
                                 : prefers_lapack(problem, call.type()))) {
    return solve_by_vendor(call, problem, a, factors);
  }
  const Types types{a.dtype, is_half(factors.values.dtype) ? a.dtype : call.type()};
  if (on_gpu) return solve_on_gpu(call, problem, types);
  solve_on_cpu(problem, types);
}

}  // namespace tolva::detail::linalg

namespace tolva::linalg {

using detail::linalg::run_eigh;
using detail::linalg::run_svd;

void eigh(const TensorView& a, const TensorView& w, const TensorView& v, const EighOptions& options,
          const Context& context) {
  run_eigh("eigh", a, w, &v, nullptr, options, context);
}

void eigh_ex(const TensorView& a, const TensorView& w, const TensorView& v, const TensorView& info,
             const EighOptions& options, const Context& context) {
  run_eigh("eigh_ex", a, w, &v, &info, options, context);
}

void eigvalsh(const TensorView& a, const TensorView& w, const EighOptions& options, const Context& context) {
  run_eigh("eigvalsh", a, w, nullptr, nullptr, options, context);
}

SvdShapes svd_shapes(const TensorView& a, const SvdOptions& options) {
  return detail::linalg::shapes_of("svd", a, options);
}

void svd(const TensorView& a, const TensorView& u, const TensorView& s, const TensorView& vh,
         const SvdOptions& options, const Context& context) {
  run_svd("svd", a, &u, s, &vh, nullptr, options, context);
}

void svd_ex(const TensorView& a, const TensorView& u, const TensorView& s, const TensorView& vh,
            const TensorView& info, const SvdOptions& options, const Context& context) {
  run_svd("svd_ex", a, &u, s, &vh, &info, options, context);
}

void svdvals(const TensorView& a, const TensorView& s, const SvdOptions& options, const Context& context) {
  run_svd("svdvals", a, nullptr, s, nullptr, nullptr, options, context);
}

}  // namespace tolva::linalg
