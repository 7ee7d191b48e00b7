// tolva._core.sparse. A Structure is a matrix whose values are passed anew with each call.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "casters.hpp"
#include "sparse/cuda/plan.hpp"
#include "sparse/product.hpp"
#include "tolva/sparse.hpp"

namespace tolva::python {
namespace {

using namespace nb::literals;
using detail::sparse::ProductCall;
using sparse::Matrix;

using Extents = std::pair<std::int64_t, std::int64_t>;

Matrix oriented(const Matrix& structure, const TensorView& data, bool transposed) {
  Matrix matrix = structure.with_data(data);
  return transposed ? matrix.transposed() : matrix;
}

void construct(Matrix* self, const TensorView& data, const TensorView& indices, const TensorView& indptr,
               Extents extents, bool inspect, const Context& context) {
  const sparse::Arrays arrays{data, indices, indptr};
  const sparse::Shape shape{extents.first, extents.second};
  new (self) Matrix(inspect ? Matrix(arrays, shape, context) : Matrix::uninspected(arrays, shape));
}

void multiply(const Matrix& structure, std::string_view operation, const TensorView& data, bool transposed,
              const TensorView& x, int axis, const TensorView& out, std::optional<DType> dtype,
              const Context& context, std::optional<TensorView> bias, const Epilogue* epilogue) {
  const sparse::Options options{std::move(bias), epilogue != nullptr ? *epilogue : Epilogue(), dtype};
  ProductCall(operation, oriented(structure, data, transposed), x, axis, out, options, context).run();
}

std::string describe(const Matrix& structure, const TensorView& data, bool transposed, const TensorView& x,
                     const TensorView& out, const Context& context) {
  return sparse::describe(oriented(structure, data, transposed), x, out, {}, context);
}

void add(const Matrix& structure, const TensorView& data, bool transposed,
         const std::optional<TensorView>& dense, const TensorView& out, const Context& context) {
  const Matrix a = oriented(structure, data, transposed);
  dense ? sparse::add(*dense, a, out, context) : sparse::to_dense(a, out, context);
}

void sample(const Matrix& structure, bool transposed, const TensorView& x, const TensorView& y,
            const TensorView& data, const Context& context) {
  sparse::sddmm(oriented(structure, data, transposed), x, y, data, context);
}

void transpose(const Matrix& structure, const TensorView& data, bool transposed, const TensorView& out_data,
               const TensorView& out_indices, const TensorView& out_indptr, const Context& context) {
  sparse::transpose(oriented(structure, data, transposed), {out_data, out_indices, out_indptr}, context);
}

}  // namespace

void bind_sparse(nb::module_& module) {
  nb::class_<Matrix>(module, "Structure", nb::is_weak_referenceable())
      .def("__init__", construct, WithoutGil())
      .def_prop_ro("indices", [](const Matrix& self) { return View{self.arrays().indices, nb::find(self)}; })
      .def_prop_ro("indptr", [](const Matrix& self) { return View{self.arrays().indptr, nb::find(self)}; })
      .def_prop_ro("inspection_bytes", &Matrix::inspection_bytes)
      .def("multiply", multiply, "operation"_a, "data"_a, "transposed"_a, "x"_a, "axis"_a, "out"_a,
           "dtype"_a.none(), "context"_a, "bias"_a = nb::none(), "epilogue"_a = nb::none(), WithoutGil())
      .def("describe", describe, WithoutGil())
      .def("add", add, "data"_a, "transposed"_a, "dense"_a.none(), "out"_a, "context"_a, WithoutGil())
      .def("sample", sample, WithoutGil())
      .def("transpose", transpose, WithoutGil());
  module.def("prefer_gpu_kernel", detail::sparse::prefer_method);
}

}  // namespace tolva::python
