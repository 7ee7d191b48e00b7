// tolva._core.linalg. Each function takes its inputs, its outputs, its options and a context, in that order.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>

#include "casters.hpp"
#include "tolva/linalg.hpp"

namespace tolva::python {
namespace {

using namespace tolva::linalg;
using View = const TensorView&;
using Number = std::optional<double>;

EighOptions eigh_options(bool upper, bool sort, double tol, int max_sweeps) {
  return {upper ? Triangle::upper : Triangle::lower, sort, tol, max_sweeps};
}

MatrixFunction function_of(int kind, double p, Number floor) {
  return {static_cast<MatrixFunction::Kind>(kind), p, floor};
}

void* find_in_scipy(const char* routine) {
  const HeldGil gil;
  return reinterpret_cast<void*>(  // NOLINT(performance-no-int-to-ptr)
      nb::cast<std::uintptr_t>(nb::module_::import_("tolva._linalg.lapack").attr("address")(routine)));
}

void bind_decompositions(nb::module_& module) {
  module.def(
      "eigh",
      [](View a, View w, View v, bool upper, bool sort, double tol, int sweeps, const Context& context) {
        eigh(a, w, v, eigh_options(upper, sort, tol, sweeps), context);
      },
      WithoutGil());
  module.def(
      "eigh_ex",
      [](View a, View w, View v, View info, bool upper, bool sort, double tol, int sweeps,
         const Context& context) { eigh_ex(a, w, v, info, eigh_options(upper, sort, tol, sweeps), context); },
      WithoutGil());
  module.def(
      "eigvalsh",
      [](View a, View w, bool upper, const Context& context) {
        eigvalsh(a, w, {.uplo = upper ? Triangle::upper : Triangle::lower}, context);
      },
      WithoutGil());
  module.def(
      "svd",
      [](View a, View u, View s, View vh, bool full, std::optional<std::int64_t> rank, double tol, int sweeps,
         const Context& context) { svd(a, u, s, vh, {full, rank, tol, sweeps}, context); },
      WithoutGil());
  module.def(
      "svd_ex",
      [](View a, View u, View s, View vh, View info, bool full, std::optional<std::int64_t> rank, double tol,
         int sweeps,
         const Context& context) { svd_ex(a, u, s, vh, info, {full, rank, tol, sweeps}, context); },
      WithoutGil());
  module.def(
      "svdvals", [](View a, View s, const Context& context) { svdvals(a, s, {}, context); }, WithoutGil());
  module.def("eigh_backward", eigh_backward, WithoutGil());
  module.def("svd_backward", svd_backward, WithoutGil());
}

void bind_functions(nb::module_& module) {
  module.def(
      "function_forward",
      [](View a, View out, View w, View v, int kind, double p, Number floor, const Context& context) {
        function_forward(function_of(kind, p, floor), a, out, w, v, context);
      },
      WithoutGil());
  module.def(
      "function_backward",
      [](View w, View v, View grad, View out, int kind, double p, Number floor, const Context& context) {
        function_backward(function_of(kind, p, floor), w, v, grad, out, context);
      },
      WithoutGil());
  module.def("polar_forward", polar_forward, WithoutGil());
  module.def("polar_backward", polar_backward, WithoutGil());
}

}  // namespace

void bind_linalg(nb::module_& module) {
  set_lapack(find_in_scipy);
  bind_decompositions(module);
  bind_functions(module);
}

}  // namespace tolva::python
