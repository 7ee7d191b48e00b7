// The steps that a call is made of, and its temporaries.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "core/function_ref.hpp"
#include "gpu/workspace.hpp"
#include "linalg/frame.hpp"
#include "linalg/types.hpp"
#include "op/arena.hpp"
#include "tolva/einsum.hpp"

namespace tolva::detail::linalg {

/// A view of rank 3: the batch, rows and columns. Vectors are single rows.
using Stack = TensorView;

Strided strided(const Stack& stack);
Strided strided(const std::optional<Stack>& stack);
Stack transposed(Stack stack);
Stack reversed(Stack stack, int mode);
/// The view with its last two modes exchanged and its values conjugated.
TensorView adjoint(TensorView matrices);
/// `count` rows or columns from `begin` on.
Stack rows_of(Stack stack, std::int64_t begin, std::int64_t count);
Stack columns_of(Stack stack, std::int64_t begin, std::int64_t count);

/// It writes its steps down for later launches, and its stacks then have placeholders for addresses. Or it
/// acts at once, for the work that depends on the values in the matrices.
class Call {
 public:
  using Step = std::function<void(const Frame& frame)>;

  /// A call that acts at once. The batch, the device and the type computed in are those of `leader`.
  Call(std::string_view operation, const TensorView& leader, const Context& context);

  /// The steps that `describe` takes, for arrays that have been checked. `operation` must outlive them.
  static Launcher plan(std::string_view operation, const TensorView& leader, Views operands, Views results,
                       FunctionRef<void(Call&)> describe);

  std::string_view operation() const { return operation_; }
  Device device() const { return device_; }
  /// Only for a call that acts at once.
  gpu::Stream stream() const { return {device_.index, context_.stream}; }
  std::int64_t batch() const { return batch_; }
  DType type() const { return type_; }
  DType real() const { return real_type(type_); }

  /// Widens the type computed in to that of a gradient.
  void compute_for(DType gradient) { type_ = promote(type_, accumulator_type(gradient)); }

  /// An operand in `type`. Only with `lazily` may it stay a conjugated view. Inputs come before outputs.
  Stack input(std::size_t operand, DType type, bool lazily = true);
  /// Where to write a result in `type`: a temporary if need be, which is copied in the end.
  Stack output(std::size_t result, DType type);

  void record(Step step);
  /// Takes the steps of `first` in each launch for which `test` holds, and else those of `second`.
  void choose(const std::function<bool(const Frame&)>& test, FunctionRef<void()> first,
              FunctionRef<void()> second);

  std::byte* allocate(std::size_t bytes);
  Stack temporary(std::int64_t rows, std::int64_t columns, DType type);
  Stack temporary(std::int64_t rows, std::int64_t columns) { return temporary(rows, columns, type_); }

  /// target = alpha * source + beta * target
  void copy(const TensorView& source, const TensorView& target, double alpha = 1, double beta = 0);
  /// target = alpha * a b + beta * target
  void multiply(const Stack& a, const Stack& b, const Stack& target, double alpha = 1, double beta = 0);
  Stack product(const Stack& a, const Stack& b);
  /// target = a diag(values) b
  void multiply_through(const Stack& a, const Stack& values, const Stack& b, const Stack& target);

  /// Fills `target` by the formula, which reads `values` if there are any.
  void write(Entries entries, const std::optional<Stack>& values, const Stack& target);

 private:
  void contract(const Equation& equation, std::vector<TensorView> operands, const TensorView& target,
                const EinsumOptions& options, double alpha = 1, double beta = 0);
  bool can_chain(const Stack& stack) const;
  /// Makes the product a link of the chain, if it is one of tiny matrices.
  bool chain_product(const Stack& a, const std::optional<Stack>& diagonal, const Stack& b,
                     const Stack& target, double alpha = 1, double beta = 0);
  void end_chain();
  std::optional<Stack> flatten(const TensorView& tensor) const;
  Stack stand_in(const TensorView& tensor, DType type, TensorView& same_shape);

  std::string_view operation_;
  Context context_;
  Device device_;
  DType type_;
  Dims batch_shape_;
  std::int64_t batch_ = 0;
  std::list<Workspace> memory_;

  bool is_planning_ = false;
  Views operands_;
  Views results_;
  std::vector<const TensorView*> inputs_;
  std::vector<std::pair<TensorView, TensorView>> staged_;
  std::vector<Step> steps_;
  /// The steps after those, which will share a launch.
  std::vector<Entries> chain_;
  op::Arena arena_;
  /// The most that a choice has taken.
  std::size_t choice_bytes_ = 0;
};

}  // namespace tolva::detail::linalg
