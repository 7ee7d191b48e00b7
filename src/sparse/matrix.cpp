#include <utility>

#include "core/layout.hpp"
#include "sparse/structure.hpp"
#include "tolva/sparse.hpp"

namespace tolva::sparse {
namespace {

using detail::fail;
using detail::format_dims;
using detail::sparse::Structure;

constexpr std::string_view operation = "matrix";

Shape block_of(const TensorView& data) {
  detail::check_input(operation, "data", data);
  if (data.rank() == 1) return {1, 1};
  if (data.rank() != 3 || data.shape[1] == 0 || data.shape[2] == 0) {
    fail<ValueError>(operation,
                     ": data must have shape [entries] or [blocks, r, c] with r and c above 0 but has ",
                     format_dims(data.shape));
  }
  detail::element_count(operation, data.shape);
  return {data.shape[1], data.shape[2]};
}

void check_index_array(std::string_view role, const TensorView& array, std::int64_t length,
                       std::string_view rule, Device device) {
  detail::check_input(operation, role, array);
  if (array.dtype != DType::int32 && array.dtype != DType::int64) {
    fail<TypeError>(operation, ": ", role, " must be int32 or int64 but is ", array.dtype);
  }
  if (array.rank() != 1 || array.shape[0] != length) {
    fail<ValueError>(operation, ": ", role, " must have shape (", length, ",), ", rule, ", but has ",
                     format_dims(array.shape));
  }
  if (array.device != device) {
    fail<ValueError>(operation, ": data is on ", device, " but ", role, " is on ", array.device);
  }
}

std::shared_ptr<Structure> borrow(const Arrays& arrays, Shape shape) {
  constexpr std::int64_t max_extent = std::int64_t{1} << 56;
  const Shape block = block_of(arrays.data);
  const auto extents = [&] { return format_dims(Dims{shape.rows, shape.columns}); };
  if (std::min(shape.rows, shape.columns) < 0 || std::max(shape.rows, shape.columns) > max_extent) {
    fail<ValueError>(operation, ": extents must be from 0 to 2^56 but the shape is ", extents());
  }
  if (shape.rows % block.rows != 0 || shape.columns % block.columns != 0) {
    fail<ValueError>(operation, ": blocks of ", block.rows, "x", block.columns, " must divide the shape ",
                     extents());
  }
  const std::int64_t entries = arrays.data.shape[0];
  const Device device = arrays.data.device;
  check_index_array("indices", arrays.indices, entries, "one for each entry of data", device);
  check_index_array("indptr", arrays.indptr, shape.rows / block.rows + 1,
                    block.rows > 1 ? "one more than the rows of blocks" : "one more than the rows", device);
  if (entries > 0 && (shape.rows == 0 || shape.columns == 0)) {
    fail<ValueError>(operation, ": the shape ", extents(), " has no room for the entry at position 0");
  }
  return std::make_shared<Structure>(arrays, shape, block);
}

Shape oriented(Shape shape, bool transposed) { return transposed ? Shape{shape.columns, shape.rows} : shape; }

}  // namespace

Matrix::Matrix(std::shared_ptr<const Structure> structure, TensorView data, bool transposed)
    : structure_(std::move(structure)), data_(std::move(data)), transposed_(transposed) {}

Matrix::Matrix(const Arrays& arrays, Shape shape, const Context& context) : data_(arrays.data) {
  auto structure = borrow(arrays, shape);
  structure->adopt(context);
  structure_ = std::move(structure);
}

Matrix Matrix::uninspected(const Arrays& arrays, Shape shape) {
  return {borrow(arrays, shape), arrays.data, false};
}

Shape Matrix::shape() const { return oriented(structure_->shape(), transposed_); }
Shape Matrix::block() const { return oriented(structure_->block(), transposed_); }
std::int64_t Matrix::nnz() const { return data_.shape[0] * block().rows * block().columns; }
Arrays Matrix::arrays() const { return {data_, structure_->indices(), structure_->indptr()}; }
Matrix Matrix::transposed() const { return {structure_, data_, !transposed_}; }
std::size_t Matrix::inspection_bytes() const { return structure_->inspection_bytes(); }

Matrix Matrix::with_data(const TensorView& data) const {
  detail::check_input("with_data", "data", data);
  if (data.shape != data_.shape) {
    fail<ValueError>("with_data: data must have shape ", format_dims(data_.shape), " but has ",
                     format_dims(data.shape));
  }
  if (data.device != device()) {
    fail<ValueError>("with_data: the matrix is on ", device(), " but data is on ", data.device);
  }
  return {structure_, data, transposed_};
}

}  // namespace tolva::sparse
