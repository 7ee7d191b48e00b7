// One call of a public function: its checks, its temporaries, and the steps that it is made of.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <list>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "cuda/workspace.hpp"
#include "einsum/basic.hpp"
#include "linalg/entries.cuh"
#include "linalg/types.hpp"
#include "tolva/context.hpp"
#include "tolva/tensor.hpp"

namespace tolva::detail::linalg {

/// A view of rank 3: the batch, rows and columns. Vectors are single rows.
using Stack = TensorView;

Strided strided(const Stack& stack);
Strided strided(const std::optional<Stack>& stack);
Stack transposed(Stack stack);
using einsum::adjoint;
/// `count` rows or columns from `begin` on.
Stack rows_of(Stack stack, std::int64_t begin, std::int64_t count);
Stack columns_of(Stack stack, std::int64_t begin, std::int64_t count);

/// Refuses anything but a batch of floating or complex matrices. The pointer may be null.
void check_matrices(std::string_view operation, std::string_view role, const TensorView& tensor);

class Call {
 public:
  using Extents = std::initializer_list<std::int64_t>;

  /// The batch, the device and the type computed in are those of `leader`.
  Call(std::string_view operation, std::string_view role, const TensorView& leader, const Context& context);

  std::string_view operation() const { return operation_; }
  Device device() const { return device_; }
  cuda::Stream stream() const { return {device_.index, context_.stream}; }
  std::int64_t batch() const { return batch_; }
  DType type() const { return type_; }
  DType real() const { return real_type(type_); }

  /// Widens the type computed in to that of a gradient.
  void compute_for(const TensorView& result);

  /// Refuses a leader that is not square, and returns its size.
  std::int64_t square_size(std::string_view role, const TensorView& leader) const;

  /// Checks an input whose shape is the batch's and then `extents`, and gives it in `type`. Only with
  /// `lazily` may it stay a conjugated view. Inputs come before outputs.
  Stack input(std::string_view role, const TensorView& tensor, Extents extents, DType type,
              bool lazily = true);
  std::optional<Stack> input(std::string_view role, const std::optional<TensorView>& tensor, Extents extents,
                             DType type);

  /// Checks an output, and gives where to write it in `type`: a temporary if need be, until finish().
  Stack output(std::string_view role, const TensorView& tensor, Extents extents, DType type);
  void finish();

  std::byte* allocate(std::size_t bytes);
  Stack temporary(std::int64_t rows, std::int64_t columns, DType type);
  Stack temporary(std::int64_t rows, std::int64_t columns) { return temporary(rows, columns, type_); }

  void copy(const TensorView& source, const TensorView& target);
  /// target = alpha * a b + beta * target
  void multiply(const Stack& a, const Stack& b, const Stack& target, double alpha = 1, double beta = 0);
  Stack product(const Stack& a, const Stack& b);
  /// target = a diag(values) b
  void multiply_through(const Stack& a, const Stack& values, const Stack& b, const Stack& target);

  /// Fills `target` by the formula, which reads `values` if there are any.
  void write(Entries entries, const std::optional<Stack>& values, const Stack& target) const;

 private:
  Dims shape_with(Extents extents) const;
  std::optional<Stack> flatten(const TensorView& tensor) const;
  Stack stand_in(const TensorView& tensor, DType type, TensorView& same_shape);

  std::string_view operation_;
  Context context_;
  Device device_;
  DType type_;
  Dims batch_shape_;
  std::int64_t batch_ = 0;
  std::vector<const TensorView*> inputs_;
  std::vector<const void*> outputs_;
  std::vector<std::pair<TensorView, const TensorView*>> staged_;
  std::list<Workspace> memory_;
};

}  // namespace tolva::detail::linalg
