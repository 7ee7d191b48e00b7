// The operation `each_matrix`: a decomposition of matrices of unequal size, which lie in one flat array.
#include <algorithm>
#include <utility>

#include "core/layout.hpp"
#include "core/message.hpp"
#include "core/numeric.hpp"
#include "cpu/parallel.hpp"
#include "gpu/workspace.hpp"
#include "op/arena.hpp"
#include "op/state.hpp"
#include "tolva/settings.hpp"

namespace tolva::detail::blocks {
namespace {

/// A stack with more elements makes good use of all threads by itself.
constexpr std::int64_t most_elements_side_by_side = std::int64_t{512} * 512;

/// The call for one stack, on parts of the flat arrays.
struct StackCall {
  Executable plan;
  /// The operand and then the results, and the bytes from the start of each flat array to them.
  std::vector<TensorView> parts;
  Dims offsets;

  std::int64_t elements() const { return element_count("each_matrix", parts[0].shape); }

  void run(const std::vector<void*>& arrays, const Context& context) const {
    std::vector<TensorView> views = parts;
    for (std::size_t index = 0; index < views.size(); ++index)
      views[index].data = static_cast<std::byte*>(arrays[index]) + offsets[index];
    op::launch(plan.state(), Views(views).first(1), Views(views).subspan(1), context);
  }
};

Launcher side_by_side(std::vector<StackCall> calls) {
  std::ranges::stable_sort(calls, std::greater(), &StackCall::elements);
  const auto alone = std::ranges::count_if(
      calls, [](const StackCall& call) { return call.elements() > most_elements_side_by_side; });
  const auto threads = static_cast<int>(std::min<std::int64_t>(get_num_threads(), std::ssize(calls) - alone));
  std::size_t whole = 0;
  std::size_t share = 0;
  for (std::int64_t index = 0; index < std::ssize(calls); ++index) {
    std::size_t& most = index < alone ? whole : share;
    most = std::max(most, round_up(calls[index].plan.workspace_bytes(), workspace_alignment));
  }
  return {std::max(whole, share * threads),
          [=, calls = std::move(calls)](Views operands, Views results, const Context& context) {
            std::vector<void*> arrays = {operands[0].data};
            for (const TensorView& result : results) arrays.push_back(result.data);
            for (std::int64_t index = 0; index < alone; ++index)
              calls[index].run(arrays, op::part_of(context, 0, whole));
            // The caller's allocator need not be safe for other threads.
            const Context plain{.workspace = context.workspace};
            cpu::parallel_tasks(std::ssize(calls) - alone, std::max(threads, 1),
                                [&](std::int64_t task, int thread) {
                                  calls[alone + task].run(arrays, op::part_of(plain, thread * share, share));
                                });
          }};
}

class EachMatrix final : public Operation {
 public:
  explicit EachMatrix(const Fields& fields)
      : of_(fields.get<Op>("of")), stacks_(fields.get<std::vector<Dims>>("stacks")) {
    const auto is_wrong = [](const Dims& shape) { return shape.size() != 3 || std::ranges::min(shape) < 0; };
    if (stacks_.empty() || std::ranges::any_of(stacks_, is_wrong))
      fail<ValueError>("each_matrix: there must be stacks, each with a count, rows and columns");
  }

  std::optional<Values> expand(const Values& operands, const Flags& /*followed*/) const override {
    check_operand_count("each_matrix", operands.size(), 1);
    if (operands[0].rank() != 1) fail<ValueError>("each_matrix: the operand must have one axis");
    std::vector<Values> parts;
    std::int64_t begin = 0;
    for (const Dims& shape : stacks_) {
      const std::int64_t count = element_count("each_matrix", shape);
      const Values made = call(of_, {reshape(slice(operands[0], 0, begin, count), shape)});
      parts.resize(made.size());
      for (std::size_t index = 0; index < made.size(); ++index)
        parts[index].push_back(reshape(made[index], {element_count("each_matrix", made[index].shape())}));
      begin += count;
    }
    if (begin != operands[0].extent(0))
      fail<ValueError>("each_matrix: the stacks have ", begin, " elements but the operand ",
                       operands[0].extent(0));
    Values results;
    for (const Values& part : parts) results.push_back(concatenate(part, 0));
    return results;
  }

  Launcher compile(Views operands, Views targets) const override {
    if (operands[0].device.is_gpu() || stacks_.size() == 1) return Operation::compile(operands, targets);
    return with_plain_results(operands, targets, self().results(specs_of(operands)),
                              [&](Views plain) { return side_by_side(plan_stacks(operands[0], plain)); });
  }

 private:
  std::vector<StackCall> plan_stacks(const TensorView& operand, Views results) const {
    std::vector<TensorView> arrays = {operand};
    arrays.insert(arrays.end(), results.begin(), results.end());
    Dims offsets(arrays.size());
    std::vector<StackCall> calls;
    for (const Dims& shape : stacks_) {
      Specs specs = {{operand.dtype, shape}};
      for (Spec& made : of_.results(specs)) specs.push_back(std::move(made));
      std::vector<TensorView> parts = arrays;
      const Dims starts = offsets;
      for (std::size_t index = 0; index < parts.size(); ++index) {
        TensorView& part = parts[index];
        const std::int64_t step = part.strides[0];
        part.data = static_cast<std::byte*>(part.data) + starts[index];
        part.shape = specs[index].shape;
        part.strides = contiguous_strides(part.shape);
        for (std::int64_t& stride : part.strides) stride *= step;
        offsets[index] += element_count("each_matrix", part.shape) * step * item_size(part.dtype);
      }
      calls.push_back({of_.compile(Views(parts).first(1), Views(parts).subspan(1)), parts, starts});
    }
    return calls;
  }

  Op of_;
  std::vector<Dims> stacks_;
};

const Registration<EachMatrix> each_matrix_name("each_matrix");

}  // namespace
}  // namespace tolva::detail::blocks
