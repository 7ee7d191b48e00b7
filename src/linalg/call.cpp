#include "linalg/call.hpp"

#include <algorithm>
#include <array>

#include "core/layout.hpp"
#include "core/message.hpp"
#include "linalg/backends.hpp"

namespace tolva::detail::linalg {
namespace {

constexpr std::int64_t max_extent = std::int64_t{1} << 30;

Stack slice(Stack stack, int mode, std::int64_t begin, std::int64_t count) {
  stack.data = static_cast<std::byte*>(stack.data) + begin * stack.strides[mode] * item_size(stack.dtype);
  stack.shape[mode] = count;
  return stack;
}

}  // namespace

Strided strided(const Stack& stack) {
  if (is_empty(stack)) return {};
  return {stack.data, stack.strides[0], stack.strides[1], stack.strides[2]};
}

Strided strided(const std::optional<Stack>& stack) { return stack ? strided(*stack) : Strided{}; }

Stack transposed(Stack stack) {
  std::swap(stack.shape[1], stack.shape[2]);
  std::swap(stack.strides[1], stack.strides[2]);
  return stack;
}

Stack rows_of(Stack stack, std::int64_t begin, std::int64_t count) {
  return slice(std::move(stack), 1, begin, count);
}

Stack columns_of(Stack stack, std::int64_t begin, std::int64_t count) {
  return slice(std::move(stack), 2, begin, count);
}

void check_matrices(std::string_view operation, std::string_view role, const TensorView& tensor) {
  check_view(operation, role, tensor);
  if (!is_floating(tensor.dtype) && !is_complex(tensor.dtype)) {
    fail<TypeError>(operation, ": ", role, " must be floating or complex but is ", tensor.dtype);
  }
  if (tensor.rank() < 2) {
    fail<ValueError>(operation, ": ", role, " must have at least two dimensions but has shape ",
                     format_dims(tensor.shape));
  }
  if (std::max(tensor.shape.end()[-2], tensor.shape.back()) > max_extent) {
    fail<ValueError>(operation, ": a matrix may have at most 2^30 rows and columns but ", role, " has shape ",
                     format_dims(tensor.shape));
  }
}

Call::Call(std::string_view operation, std::string_view role, const TensorView& leader,
           const Context& context)
    : operation_(operation),
      context_(context),
      device_(leader.device),
      type_(accumulator_type(leader.dtype)) {
  check_matrices(operation, role, leader);
  batch_shape_.assign(leader.shape.begin(), leader.shape.end() - 2);
  batch_ = element_count(operation, batch_shape_);
}

void Call::compute_for(const TensorView& result) {
  check_matrices(operation_, "grad_a", result);
  type_ = promote(type_, accumulator_type(result.dtype));
}

std::int64_t Call::square_size(std::string_view role, const TensorView& leader) const {
  if (leader.shape.end()[-2] != leader.shape.back()) {
    fail<ValueError>(operation_, ": the matrices of ", role, " must be square but its shape is ",
                     format_dims(leader.shape));
  }
  return leader.shape.back();
}

Dims Call::shape_with(Extents extents) const {
  Dims shape = batch_shape_;
  shape.insert(shape.end(), extents);
  return shape;
}

// The view of rank 3, if one stride can walk the batch.
std::optional<Stack> Call::flatten(const TensorView& tensor) const {
  Stack stack{tensor.data, tensor.dtype, device_,
              {1, 1, 1},   {0, 0, 0},    tensor.conj && is_complex(tensor.dtype)};
  int mode = tensor.rank();
  for (int target = 2; mode > std::ssize(batch_shape_); --target) {
    stack.shape[target] = tensor.shape[--mode];
    stack.strides[target] = tensor.strides[mode];
  }
  while (mode-- > 0) {
    if (stack.shape[0] == 1) {
      stack.strides[0] = tensor.strides[mode];
    } else if (tensor.shape[mode] != 1 && tensor.strides[mode] != stack.shape[0] * stack.strides[0] &&
               !is_empty(tensor)) {
      return std::nullopt;
    }
    stack.shape[0] *= tensor.shape[mode];
  }
  return stack;
}

Stack Call::stand_in(const TensorView& tensor, DType type, TensorView& same_shape) {
  same_shape = {allocate(byte_count(operation_, tensor.shape, type)), type, device_, tensor.shape,
                contiguous_strides(tensor.shape)};
  return *flatten(same_shape);
}

Stack Call::input(std::string_view role, const TensorView& tensor, Extents extents, DType type, bool lazily) {
  check_input(operation_, role, tensor);
  if (const Dims shape = shape_with(extents); tensor.shape != shape) {
    fail<ValueError>(operation_, ": ", role, " must have shape ", format_dims(shape), " but has ",
                     format_dims(tensor.shape));
  }
  if (tensor.device != device_) {
    fail<ValueError>(operation_, ": ", role, " must be on ", device_, " but is on ", tensor.device);
  }
  if (!can_cast(tensor.dtype, type)) {
    fail<TypeError>(operation_, ": ", role, " must be real but is ", tensor.dtype);
  }
  std::optional<Stack> stack = flatten(tensor);
  if (stack && tensor.dtype == type && (lazily || !stack->conj)) {
    inputs_.push_back(&tensor);
    return *std::move(stack);
  }
  TensorView dense;
  stack = stand_in(tensor, type, dense);
  copy(tensor, dense);
  return *std::move(stack);
}

std::optional<Stack> Call::input(std::string_view role, const std::optional<TensorView>& tensor,
                                 Extents extents, DType type) {
  if (!tensor) return std::nullopt;
  return input(role, *tensor, extents, type);
}

Stack Call::output(std::string_view role, const TensorView& tensor, Extents extents, DType type) {
  check_output(operation_, role, tensor, shape_with(extents), device_);
  if (!can_cast(type, tensor.dtype)) {
    fail<TypeError>(operation_, ": the result ", role, " is ", type, " and cannot be stored as ",
                    tensor.dtype);
  }
  if (!is_empty(tensor)) {
    if (std::ranges::count(outputs_, tensor.data) > 0) {
      fail<ValueError>(operation_, ": ", role, " must not share memory with another result");
    }
    outputs_.push_back(tensor.data);
  }
  const auto overlaps = [&](const TensorView* input) { return may_overlap(*input, tensor); };
  std::optional<Stack> stack = flatten(tensor);
  if (stack && tensor.dtype == type && std::ranges::none_of(inputs_, overlaps)) return *std::move(stack);
  return stand_in(tensor, type, staged_.emplace_back(TensorView{}, &tensor).first);
}

void Call::finish() {
  for (const auto& [dense, target] : staged_) copy(dense, *target);
}

std::byte* Call::allocate(std::size_t bytes) {
  std::byte* const memory = memory_.emplace_back(operation_, bytes, device_, context_).data();
  if (context_.workspace != nullptr) {
    const std::size_t taken = std::min(round_up(bytes, workspace_alignment), context_.workspace_bytes);
    context_.workspace = static_cast<std::byte*>(context_.workspace) + taken;
    context_.workspace_bytes -= taken;
  }
  return memory;
}

Stack Call::temporary(std::int64_t rows, std::int64_t columns, DType type) {
  const Dims shape = {batch_, rows, columns};
  return {allocate(byte_count(operation_, shape, type)), type, device_, shape, contiguous_strides(shape)};
}

void Call::copy(const TensorView& source, const TensorView& target) {
  if (is_empty(target)) return;
  einsum::copy(source, target, context_);
}

void Call::multiply(const Stack& a, const Stack& b, const Stack& target, double alpha, double beta) {
  einsum::matmul(a, b, target, context_, alpha, beta);
}

Stack Call::product(const Stack& a, const Stack& b) {
  Stack target = temporary(a.shape[1], b.shape[2]);
  multiply(a, b, target);
  return target;
}

void Call::multiply_through(const Stack& a, const Stack& values, const Stack& b, const Stack& target) {
  static const auto* const equation = new Equation("bik,bxk,bkj->bij");
  tolva::einsum(*equation, std::array{a, values, b}, target, 1, 0, {}, context_);
}

void Call::write(Entries entries, const std::optional<Stack>& values, const Stack& target) const {
  if (is_empty(target)) return;
  entries.batch = target.shape[0];
  entries.rows = static_cast<int>(target.shape[1]);
  entries.columns = static_cast<int>(target.shape[2]);
  entries.out = strided(target);
  entries.values = strided(values);
  entries.count = values ? static_cast<int>(values->shape[2]) : 0;
  if (device_.is_cuda()) {
    write_on_gpu(entries, type_, stream());
  } else {
    write_on_cpu(entries, type_);
  }
}

}  // namespace tolva::detail::linalg
