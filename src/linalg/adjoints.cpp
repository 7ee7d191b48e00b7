// The adjoints of eigh, the SVD and the polar factor.

#include <algorithm>
#include <cmath>

#include "core/layout.hpp"
#include "core/message.hpp"
#include "linalg/decompose.hpp"
#include "tolva/linalg.hpp"

namespace tolva::detail::linalg {
namespace {

/// Values closer than this, relative to the largest, are equal to within rounding.
double tie_tolerance(std::int64_t n, DType type) { return 6 * std::sqrt(n) * epsilon_of(type); }

/// Thin factors of tall matrices, with what is known of their gradients.
struct SvdAdjoint {
  Stack u;
  Stack s;
  Stack vh;
  std::optional<Stack> grad_u;  // These three cover the first `kept` values.
  std::optional<Stack> grad_s;
  std::optional<Stack> grad_vh;
  std::int64_t kept = 0;
  Stack grad_a;
  bool is_polar = false;

  // a^T = vh^T diag(s) u^T
  void make_tall() {
    if (u.shape[1] >= vh.shape[2]) return;
    std::swap(u, vh);
    std::swap(grad_u, grad_vh);
    for (Stack* stack : {&u, &vh, &grad_a, grad_u ? &*grad_u : nullptr, grad_vh ? &*grad_vh : nullptr}) {
      if (stack != nullptr) *stack = transposed(*stack);
    }
  }

  // The columns that a full SVD adds move only to stay orthogonal to the others, which take on their
  // gradient.
  void fold_complement(Call& call) {
    const std::int64_t n = s.shape[2];
    const std::int64_t added = u.shape[2] - n;
    if (added == 0) return;
    const Stack complement = columns_of(u, n, added);
    u = columns_of(u, 0, n);
    if (!grad_u) return;
    const Stack folded = call.temporary(u.shape[1], n);
    call.copy(columns_of(*grad_u, 0, n), folded);
    call.multiply(complement, call.product(adjoint(columns_of(*grad_u, n, added)), u), folded, -1, 1);
    grad_u = folded;
  }

  void run(Call& call) {
    const std::int64_t m = u.shape[1];
    const std::int64_t n = s.shape[2];
    Entries entries{.formula = Formula::svd_coupling,
                    .diagonal = strided(grad_s),
                    .kept = static_cast<int>(kept),
                    .tolerance = tie_tolerance(n, call.type()),
                    .tall = m > n && grad_u,
                    .polar = is_polar};
    if (grad_u) entries.first = strided(call.product(adjoint(u), *grad_u));
    if (grad_vh) entries.second = strided(call.product(vh, adjoint(*grad_vh)));
    const Stack core = call.temporary(n, n);
    call.write(entries, s, core);

    const Stack left = call.temporary(m, n);
    if (entries.tall) {
      entries.formula = Formula::divide_columns;
      entries.first = strided(grad_u);
      call.write(entries, s, left);
    }
    call.multiply(u, core, left, 1, entries.tall ? 1 : 0);
    call.multiply(left, vh, grad_a);
  }
};

/// The discarded vectors take part in the gradient of the kept ones, so they are found again.
void restore_discarded(Call& call, const Stack& a, SvdAdjoint& adjoint) {
  const std::int64_t n = std::min(a.shape[1], a.shape[2]);
  const Factors thin{call.temporary(1, n, call.real()), call.temporary(a.shape[1], n),
                     call.temporary(n, a.shape[2])};
  decompose(call, a, thin, default_settings(Reading::general));
  call.copy(adjoint.u, columns_of(*thin.left, 0, adjoint.kept));
  call.copy(adjoint.vh, rows_of(*thin.right, 0, adjoint.kept));
  adjoint.u = *thin.left;
  adjoint.s = thin.values;
  adjoint.vh = *thin.right;
}

}  // namespace
}  // namespace tolva::detail::linalg

namespace tolva::linalg {

using namespace detail::linalg;

void eigh_backward(const TensorView& w, const TensorView& v, const Gradient& grad_w, const Gradient& grad_v,
                   const TensorView& grad_a, const Context& context) {
  Call call("eigh_backward", "v", v, context);
  call.compute_for(grad_a);
  const std::int64_t n = call.square_size("v", v);
  const Stack vectors = call.input("v", v, {n, n}, call.type());
  const Stack values = call.input("w", w, {n}, call.real());
  Entries entries{.formula = Formula::eigh_coupling,
                  .diagonal = strided(call.input("grad_w", grad_w, {n}, call.real())),
                  .tolerance = tie_tolerance(n, call.type())};
  const std::optional<Stack> turn = call.input("grad_v", grad_v, {n, n}, call.type());
  const Stack result = call.output("grad_a", grad_a, {n, n}, call.type());
  if (detail::is_empty(result)) return;

  if (turn) entries.first = strided(call.product(adjoint(vectors), *turn));
  const Stack core = call.temporary(n, n);
  call.write(entries, values, core);
  call.multiply(call.product(vectors, core), adjoint(vectors), result);
  call.finish();
}

void svd_backward(const TensorView& a, const TensorView& u, const TensorView& s, const TensorView& vh,
                  const Gradient& grad_u, const Gradient& grad_s, const Gradient& grad_vh,
                  const TensorView& grad_a, const Context& context) {
  Call call("svd_backward", "a", a, context);
  call.compute_for(grad_a);
  check_matrices(call.operation(), "u", u);
  check_matrices(call.operation(), "vh", vh);
  const std::int64_t m = a.shape.end()[-2];
  const std::int64_t n = a.shape.back();
  const bool full = u.shape.back() == m && vh.shape.end()[-2] == n;
  const std::int64_t kept = std::min({m, n, u.shape.back()});
  const std::int64_t left = full ? m : kept;
  const std::int64_t right = full ? n : kept;
  SvdAdjoint adjoint{call.input("u", u, {m, left}, call.type()),
                     call.input("s", s, {kept}, call.real()),
                     call.input("vh", vh, {right, n}, call.type()),
                     {},
                     call.input("grad_s", grad_s, {kept}, call.real()),
                     {},
                     kept};
  if (grad_u) adjoint.grad_u = call.input("grad_u", *grad_u, {m, left}, call.type(), false);
  if (grad_vh) adjoint.grad_vh = call.input("grad_vh", *grad_vh, {right, n}, call.type(), false);
  std::optional<Stack> whole;
  if (kept < std::min(m, n) && kept > 0 && (grad_u || grad_vh))
    whole = call.input("a", a, {m, n}, call.type());
  adjoint.grad_a = call.output("grad_a", grad_a, {m, n}, call.type());
  if (detail::is_empty(grad_a)) return;

  if (whole) restore_discarded(call, *whole, adjoint);
  adjoint.make_tall();
  adjoint.fold_complement(call);
  adjoint.run(call);
  call.finish();
}

void polar_backward(const TensorView& u, const TensorView& s, const TensorView& vh, const TensorView& grad_q,
                    const TensorView& grad_a, const Context& context) {
  Call call("polar_backward", "u", u, context);
  check_matrices(call.operation(), "vh", vh);
  const std::int64_t m = u.shape.end()[-2];
  const std::int64_t n = vh.shape.back();
  const std::int64_t k = std::min(m, n);
  SvdAdjoint adjoint{.u = call.input("u", u, {m, k}, call.type()),
                     .s = call.input("s", s, {k}, call.real()),
                     .vh = call.input("vh", vh, {k, n}, call.type()),
                     .kept = k,
                     .is_polar = true};
  const Stack grad = call.input("grad_q", grad_q, {m, n}, call.type());
  adjoint.grad_a = call.output("grad_a", grad_a, {m, n}, call.type());
  if (detail::is_empty(grad_a)) return;

  adjoint.make_tall();
  adjoint.grad_u = call.product(m < n ? transposed(grad) : grad, detail::linalg::adjoint(adjoint.vh));
  adjoint.run(call);
  call.finish();
}

}  // namespace tolva::linalg
