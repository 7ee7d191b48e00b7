// The operations that visit each stored entry once.
#include "sparse/checks.hpp"
#include "sparse/convert.hpp"

namespace tolva::sparse {
namespace {

using namespace detail;
using namespace detail::sparse;

// out = dense + a in `dtype`, with zeros for a null `dense`.
void add_to(std::string_view operation, const TensorView* dense, const Matrix& a, DType dtype,
            const TensorView& out, const Context& context) {
  check_output(operation, "out", out, extents_of(a), a.device());
  check_cast(operation, "a result", dtype, out.dtype);
  a.structure().prepare(operation, false, context);
  if (is_empty(out)) return;
  const DType sum_type = is_half(dtype) || dtype == DType::boolean ? DType::float32 : dtype;
  const bool in_place = dense != nullptr && dense->data == out.data && dense->strides == out.strides &&
                        is_stored_as(*dense, out.dtype);
  const bool direct = out.dtype == sum_type && !overlaps_matrix(out, a) &&
                      (dense == nullptr || in_place || !may_overlap(*dense, out));
  Scratch::run(operation, a.device(), context, [&](Scratch& scratch) {
    const Index index = a.structure().index(false, scratch);
    const void* values = dense_data(a.data(), sum_type, scratch);
    const TensorView sum = direct ? out : temporary_like(out, sum_type, scratch);
    if (dense == nullptr) {
      fill_with_zeros(sum, scratch);
    } else if (!(direct && in_place)) {
      copy(*dense, sum, scratch);
    }
    const int row_mode = a.is_transposed() ? 1 : 0;
    const ScatterParams params{index.pattern, values, sum.data, sum.strides[row_mode],
                               sum.strides[1 - row_mode]};
    backend(a.device()).scatter(params, sum_type, index.type, scratch);
    if (!direct) copy(sum, out, scratch);
  });
}

// The matrix with each row's elements adjacent.
TensorView with_dense_rows(const TensorView& matrix, DType type, Scratch& scratch) {
  if (is_stored_as(matrix, type) && (matrix.strides[1] == 1 || matrix.shape[1] <= 1)) return matrix;
  TensorView result = temporary(matrix.shape, type, scratch);
  copy(matrix, result, scratch);
  return result;
}

}  // namespace

void add(const TensorView& dense, const Matrix& a, const TensorView& out, const Context& context) {
  check_operand("add", "the dense operand", dense, a);
  const TensorView stretched = broadcast_to("add", "the dense operand", dense, extents_of(a));
  add_to("add", &stretched, a, promote(dense.dtype, a.dtype()), out, context);
}

void to_dense(const Matrix& a, const TensorView& out, const Context& context) {
  add_to("to_dense", nullptr, a, a.dtype(), out, context);
}

void sddmm(const Matrix& a, const TensorView& x, const TensorView& y, const TensorView& data,
           const Context& context) {
  constexpr std::string_view operation = "sddmm";
  check_operand(operation, "x", x, a);
  check_operand(operation, "y", y, a);
  if (x.rank() != 2 || y.rank() != 2 || x.shape[1] != y.shape[0] ||
      Shape{x.shape[0], y.shape[1]} != a.shape()) {
    fail<ValueError>(operation, ": x @ y must have the matrix's shape ", format_dims(extents_of(a)),
                     " but x has shape ", format_dims(x.shape), " and y has ", format_dims(y.shape));
  }
  check_output(operation, "the result", data, a.data().shape, a.device());
  // The result's type may be narrower than NumPy's promotion, as torch's is for an integer and a float.
  DType dtype = promote(x.dtype, y.dtype);
  check_cast(operation, "a result", dtype, data.dtype);
  if (x.dtype != y.dtype && !is_integer(dtype) && (is_integer(x.dtype) || is_integer(y.dtype)))
    dtype = data.dtype;
  check_arithmetic(operation, dtype);
  a.structure().prepare(operation, false, context);
  if (is_empty(data)) return;

  const Backend& device = backend(a.device());
  const DType type = device.sample_type(dtype);
  const TensorView columns = swapped(y, 0, 1);
  const bool direct = data.dtype == type && is_contiguous(data) && !may_overlap(data, x) &&
                      !may_overlap(data, y) && !may_overlap(data, a.structure().indices()) &&
                      !may_overlap(data, a.structure().indptr());
  Scratch::run(operation, a.device(), context, [&](Scratch& scratch) {
    const Index index = a.structure().index(false, scratch);
    const TensorView left = with_dense_rows(a.is_transposed() ? columns : x, type, scratch);
    const TensorView right = with_dense_rows(a.is_transposed() ? x : columns, type, scratch);
    const TensorView result = direct ? data : temporary(data.shape, type, scratch);
    const SampleParams params{index.pattern,   result.data,      left.data, right.data,
                              left.strides[0], right.strides[0], x.shape[1]};
    device.sample(params, type, index.type, scratch);
    if (!direct) copy(is_integer(dtype) ? converted(result, dtype, scratch) : result, data, scratch);
  });
}

void transpose(const Matrix& a, const Arrays& out, const Context& context) {
  constexpr std::string_view operation = "transpose";
  const Matrix result = a.transposed();
  const std::int64_t entries = a.data().shape[0];
  const std::int64_t rows = result.shape().rows / result.block().rows;
  const Dims data_shape =
      a.data().rank() == 1 ? Dims{entries} : Dims{entries, result.block().rows, result.block().columns};
  check_output(operation, "data", out.data, data_shape, a.device());
  check_output(operation, "indices", out.indices, Dims{entries}, a.device());
  check_output(operation, "indptr", out.indptr, Dims{rows + 1}, a.device());
  check_cast(operation, "data", a.dtype(), out.data.dtype);
  const bool fits = std::max(entries, result.shape().columns / result.block().columns) <= INT32_MAX;
  for (const TensorView* array : {&out.indices, &out.indptr}) {
    if (array->dtype != DType::int64 && !(fits && array->dtype == DType::int32)) {
      fail<TypeError>(operation, ": indices and indptr must be ", fits ? "int32 or " : "",
                      "int64 but one is ", array->dtype);
    }
  }
  for (const TensorView* array : {&out.data, &out.indices, &out.indptr}) {
    if (overlaps_matrix(*array, a)) fail<ValueError>(operation, ": the result must not overlap the matrix");
  }
  a.structure().prepare(operation, result.is_transposed(), context);

  Scratch::run(operation, a.device(), context, [&](Scratch& scratch) {
    const Index index = a.structure().index(result.is_transposed(), scratch);
    const void* values = values_in_order(a, index, a.dtype(), scratch);
    const auto emit = [&](const void* source, DType type, const TensorView& target) {
      copy({const_cast<void*>(source), type, a.device(), target.shape, contiguous_strides(target.shape)},
           target, scratch);
    };
    emit(values, a.dtype(), out.data);
    emit(index.pattern.indices, index.type, out.indices);
    emit(index.pattern.indptr, index.type, out.indptr);
  });
}

}  // namespace tolva::sparse
