#include "linalg/call.hpp"

#include <algorithm>

#include "core/layout.hpp"
#include "einsum/program_cache.hpp"
#include "linalg/backends.hpp"
#include "op/reusable.hpp"

namespace tolva::detail::linalg {
namespace {

TensorView in_region(TensorView tensor, std::size_t region) {
  tensor.data = placeholder(region, alignment_of(tensor.data));
  return tensor;
}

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

Stack reversed(Stack stack, int mode) {
  const std::int64_t last = (stack.shape[mode] - 1) * stack.strides[mode];
  stack.data = static_cast<std::byte*>(stack.data) + last * item_size(stack.dtype);
  stack.strides[mode] = -stack.strides[mode];
  return stack;
}

TensorView adjoint(TensorView matrices) {
  const int last = matrices.rank() - 1;
  std::swap(matrices.shape[last], matrices.shape[last - 1]);
  std::swap(matrices.strides[last], matrices.strides[last - 1]);
  matrices.conj = !matrices.conj;
  return matrices;
}

Stack rows_of(Stack stack, std::int64_t begin, std::int64_t count) {
  return slice(std::move(stack), 1, begin, count);
}

Stack columns_of(Stack stack, std::int64_t begin, std::int64_t count) {
  return slice(std::move(stack), 2, begin, count);
}

Call::Call(std::string_view operation, const TensorView& leader, const Context& context)
    : operation_(operation),
      context_(context),
      device_(leader.device),
      type_(accumulator_type(leader.dtype)),
      batch_shape_(leader.shape.begin(), leader.shape.end() - 2),
      batch_(element_count(operation, batch_shape_)),
      arena_(operation) {}

Launcher Call::plan(std::string_view operation, const TensorView& leader, Views operands, Views results,
                    FunctionRef<void(Call&)> describe) {
  Call call(operation, leader, {});
  call.is_planning_ = true;
  call.operands_ = operands;
  call.results_ = results;
  describe(call);
  for (const auto& [dense, target] : call.staged_) call.copy(dense, target);
  call.end_chain();
  return {std::max(call.arena_.bytes(), call.choice_bytes_),
          [steps = std::move(call.steps_)](Views inputs, Views outputs, const Context& context) {
            for (const Step& step : steps) step({inputs, outputs, context});
          }};
}

void Call::record(Step step) {
  if (!is_planning_) return step({{}, {}, context_});
  end_chain();
  steps_.push_back(std::move(step));
}

bool Call::can_chain(const Stack& stack) const {
  return is_planning_ && device_.is_gpu() && batch_ <= chained_batch && stack.shape[0] == batch_ &&
         std::max(stack.shape[1], stack.shape[2]) <= chained_side;
}

void Call::end_chain() {
  if (!chain_.empty()) steps_.push_back(chain_on_gpu(std::exchange(chain_, {}), type_, device_.index));
}

bool Call::chain_product(const Stack& a, const std::optional<Stack>& diagonal, const Stack& b,
                         const Stack& target, double alpha, double beta) {
  const auto suits = [&](const Stack& stack) { return can_chain(stack) && stack.dtype == type_; };
  if (!suits(a) || !suits(b) || !suits(target) || may_overlap(a, target) || may_overlap(b, target) ||
      target.conj || (beta != 0 && beta != 1) || (diagonal && (!suits(*diagonal) || diagonal->conj))) {
    return false;
  }
  write({.formula = Formula::product,
         .first = strided(a),
         .second = strided(b),
         .diagonal = strided(diagonal),
         .conjugate = a.conj,
         .conjugate_second = b.conj,
         .adds = beta == 1,
         .length = static_cast<int>(a.shape[2]),
         .target = alpha},
        std::nullopt, target);
  return true;
}

void Call::choose(const std::function<bool(const Frame&)>& test, FunctionRef<void()> first,
                  FunctionRef<void()> second) {
  if (!is_planning_) return test({{}, {}, context_}) ? first() : second();
  end_chain();
  const auto steps_of = [&](FunctionRef<void()> branch) {
    const op::Arena before = arena_;
    std::vector<Step> earlier = std::exchange(steps_, {});
    branch();
    end_chain();
    choice_bytes_ = std::max(choice_bytes_, std::exchange(arena_, before).bytes());
    return std::exchange(steps_, std::move(earlier));
  };
  record([test, chosen = steps_of(first), other = steps_of(second)](const Frame& frame) {
    for (const Step& step : test(frame) ? chosen : other) step(frame);
  });
}

// The view of rank 3, if one stride can walk the batch and one the modes after the rows.
std::optional<Stack> Call::flatten(const TensorView& tensor) const {
  Stack stack{tensor.data, tensor.dtype, device_,
              {1, 1, 1},   {0, 0, 0},    tensor.conj && is_complex(tensor.dtype)};
  int mode = tensor.rank();
  const auto batch_rank = static_cast<int>(batch_shape_.size());
  while (mode-- > 0) {
    const int target = mode < batch_rank ? 0 : mode == batch_rank && mode + 1 < tensor.rank() ? 1 : 2;
    if (stack.shape[target] == 1) {
      stack.strides[target] = tensor.strides[mode];
    } else if (tensor.shape[mode] != 1 &&
               tensor.strides[mode] != stack.shape[target] * stack.strides[target] && !is_empty(tensor)) {
      return std::nullopt;
    }
    stack.shape[target] *= tensor.shape[mode];
  }
  return stack;
}

Stack Call::stand_in(const TensorView& tensor, DType type, TensorView& same_shape) {
  same_shape = {allocate(byte_count(operation_, tensor.shape, type)), type, device_, tensor.shape,
                contiguous_strides(tensor.shape)};
  return *flatten(same_shape);
}

Stack Call::input(std::size_t operand, DType type, bool lazily) {
  const TensorView tensor = in_region(operands_[operand], 1 + operand);
  std::optional<Stack> stack = flatten(tensor);
  if (stack && tensor.dtype == type && (lazily || !stack->conj)) {
    inputs_.push_back(&operands_[operand]);
    return *std::move(stack);
  }
  TensorView dense;
  stack = stand_in(tensor, type, dense);
  copy(tensor, dense);
  return *std::move(stack);
}

Stack Call::output(std::size_t result, DType type) {
  const TensorView tensor = in_region(results_[result], 1 + operands_.size() + result);
  const auto overlaps = [&](const TensorView* input) { return may_overlap(*input, results_[result]); };
  std::optional<Stack> stack = flatten(tensor);
  if (stack && tensor.dtype == type && std::ranges::none_of(inputs_, overlaps)) return *std::move(stack);
  return stand_in(tensor, type, staged_.emplace_back(TensorView{}, tensor).first);
}

std::byte* Call::allocate(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  if (is_planning_) return static_cast<std::byte*>(placeholder(0, 0)) + arena_.take(bytes);
  return memory_.emplace_back(operation_, bytes, device_, context_).data();
}

Stack Call::temporary(std::int64_t rows, std::int64_t columns, DType type) {
  const Dims shape = {batch_, rows, columns};
  return {allocate(byte_count(operation_, shape, type)), type, device_, shape, contiguous_strides(shape)};
}

void Call::contract(const Equation& equation, std::vector<TensorView> operands, const TensorView& target,
                    const EinsumOptions& options, double alpha, double beta) {
  if (is_empty(target)) return;
  if (!is_planning_) return tolva::einsum(equation, operands, target, alpha, beta, options, context_);
  einsum::Call call{equation, operands, {}, {}, target, options, alpha, beta};
  auto program = einsum::find_program(call);
  const std::size_t offset = arena_.take(program->workspace_bytes);
  arena_.release(offset);
  operands.push_back(target);
  const auto views = std::make_shared<op::Reusable<std::vector<TensorView>>>(std::move(operands));
  record([=, &equation, overlaps = call.overlaps](const Frame& frame) {
    views->lend([&](std::span<TensorView> bound) {
      for (std::size_t index = 0; index < bound.size(); ++index)
        bound[index].data = frame.bind(views->original()[index].data);
      const Views factors = bound.first(bound.size() - 1);
      einsum::run(*program, {equation, factors, {}, {}, bound.back(), options, alpha, beta, overlaps},
                  op::part_of(frame.context, offset, program->workspace_bytes));
    });
  });
}

void Call::copy(const TensorView& source, const TensorView& target, double alpha, double beta) {
  static const auto* const equation = new Equation("...->...");
  contract(*equation, {source}, target, {.dtype = target.dtype}, alpha, beta);
}

void Call::multiply(const Stack& a, const Stack& b, const Stack& target, double alpha, double beta) {
  static const auto* const equation = new Equation("bik,bkj->bij");
  if (!chain_product(a, std::nullopt, b, target, alpha, beta))
    contract(*equation, {a, b}, target, {}, alpha, beta);
}

Stack Call::product(const Stack& a, const Stack& b) {
  Stack target = temporary(a.shape[1], b.shape[2]);
  multiply(a, b, target);
  return target;
}

void Call::multiply_through(const Stack& a, const Stack& values, const Stack& b, const Stack& target) {
  static const auto* const equation = new Equation("bik,bxk,bkj->bij");
  if (!chain_product(a, values, b, target)) contract(*equation, {a, values, b}, target, {});
}

void Call::write(Entries entries, const std::optional<Stack>& values, const Stack& target) {
  if (is_empty(target)) return;
  entries.batch = target.shape[0];
  entries.rows = static_cast<int>(target.shape[1]);
  entries.columns = static_cast<int>(target.shape[2]);
  entries.out = strided(target);
  entries.values = strided(values);
  entries.count = values ? static_cast<int>(values->shape[2]) : 0;
  if (can_chain(target)) {
    if (chain_.size() == most_links) end_chain();
    chain_.push_back(entries);
  } else if (device_.is_gpu()) {
    record(entries_on_gpu(entries, type_, device_.index));
  } else {
    record([entries, type = type_](const Frame& frame) { write_on_cpu(frame.bind(entries), type); });
  }
}

}  // namespace tolva::detail::linalg
