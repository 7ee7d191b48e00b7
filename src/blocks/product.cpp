// The operation `block_product`: one step of a contraction of block tensors, on their flat arrays.
#include <algorithm>

#include "blocks/partial_sums.hpp"
#include "core/layout.hpp"
#include "core/message.hpp"
#include "core/numeric.hpp"
#include "op/arena.hpp"
#include "op/views.hpp"
#include "tolva/settings.hpp"

namespace tolva::detail::blocks {
namespace {

/// Multiply-adds that are worth a task on a CPU, and a warp on a GPU.
constexpr double least_cpu_part = 1 << 16;
constexpr double least_gpu_part = 1 << 10;

Pass clearing_pass(const TensorView& out) {
  Target whole;
  for (int axis = 0; axis < out.rank(); ++axis)
    whole.free.push_back({.extent = out.shape[axis], .out = out.strides[axis]});
  return {.dtype = out.dtype, .inputs = 1, .targets = {whole}};
}

Launcher plan_product(const Pairing& pairing, std::size_t result, Views operands, const TensorView& out) {
  if (is_empty(out)) return {.launch = [](Views, Views, const Context&) {}};
  Pass product = product_pass(pairing, result, operands, out);
  std::int64_t unwritten = element_count("block_product", out.shape);
  for (const Target& target : product.targets) unwritten -= target.elements();
  if (unwritten < 0) fail<ValueError>("block_product: the blocks of the result must not overlap");
  const PartialSums sums = cut_long_sums(product, out.device.is_gpu() ? least_gpu_part : least_cpu_part);

  std::vector<std::pair<PassPlan, bool>> plans;
  std::size_t scratch_bytes = 0;
  const auto add = [&](const Pass& pass) {
    if (pass.targets.empty()) return;
    plans.emplace_back(
        out.device.is_gpu() ? plan_gpu_pass(pass, out.device.index) : plan_cpu_pass(pass, get_num_threads()),
        pass.adds_partials);
    scratch_bytes = std::max(scratch_bytes, plans.back().first.workspace_bytes);
  };
  if (unwritten > 0) add(clearing_pass(out));
  add(product);
  add(sums.total);

  op::Arena arena("block_product");
  arena.take(Spec{out.dtype, {sums.elements}});
  const std::size_t scratch = arena.take(scratch_bytes);
  return {arena.bytes(), [=, plans = std::move(plans)](Views factors, Views results, const Context& context) {
            void* const partials = context.workspace;
            for (const auto& [plan, adds_partials] : plans) {
              plan.run({adds_partials ? partials : factors.front().data, factors.back().data, results[0].data,
                        partials, op::part_of(context, scratch, scratch_bytes).workspace, context.stream});
            }
          }};
}

class BlockProduct final : public Operation {
 public:
  explicit BlockProduct(const Fields& fields)
      : pairing_(fields), result_(fields.get<std::size_t>("result", factor_count())) {
    if (result_ > factor_count())
      fail<ValueError>("block_product: there is no term ", result_, " for the result");
  }

  Specs results(const Specs& operands) const override {
    check_operand_count("block_product", operands.size(), factor_count());
    const DType dtype = operands[0].dtype;
    Dims shape;
    for (std::size_t index = 0; index < operands.size(); ++index) {
      const Spec& operand = operands[index];
      if (operand.dtype != dtype || !(is_floating(dtype) || is_complex(dtype)) || is_half(dtype)) {
        fail<TypeError>(
            "block_product: the operands must share one of float32, float64, complex64 and "
            "complex128, but operand ",
            index, " is ", operand.dtype);
      }
      const std::int64_t size = pairing_.sides()[term_of(index)].size;
      if (operand.rank() == 0 || operand.shape.back() != size) {
        fail<ValueError>("block_product: the last axis of operand ", index, " must have ", size,
                         " elements, but its shape is ", format_dims(operand.shape));
      }
      shape =
          op::broadcast_shapes("block_product", shape, Dims(operand.shape.begin(), operand.shape.end() - 1));
    }
    shape.push_back(pairing_.sides()[result_].size);
    return {{dtype, shape}};
  }

  Launcher compile(Views operands, Views targets) const override {
    return with_plain_results(operands, targets, results(specs_of(operands)), [&](Views plain) {
      return plan_product(pairing_, result_, operands, plain[0]);
    });
  }

  Values vjp(const Primal& primal, const Values& gradients, const Flags& wanted) const override {
    Values answers(factor_count());
    for (std::size_t index = 0; index < answers.size(); ++index) {
      if (!wanted[index]) continue;
      Values factors = gradients;
      if (const std::size_t other = 1 - index; factor_count() == 2)
        factors.insert(term_of(other) < result_ ? factors.begin() : factors.end(),
                       conj(primal.operands[other]));
      answers[index] = call(Op("block_product", pairing_.fields().set("result", term_of(index))), factors)[0];
    }
    return answers;
  }

  Values jvp(const Primal& primal, const Values& tangents) const override {
    const Op product = self();
    Value sum;
    for (std::size_t index = 0; index < tangents.size(); ++index) {
      if (!tangents[index]) continue;
      Values factors = primal.operands;
      factors[index] = tangents[index];
      sum = sum + call(product, factors)[0];
    }
    return {sum};
  }

  std::optional<Values> batch(const Values& operands, const Flags& mapped) const override {
    int rank = 0;
    for (std::size_t index = 0; index < operands.size(); ++index)
      rank = std::max(rank, operands[index].rank() - (mapped[index] ? 1 : 0));
    Values aligned = operands;
    for (std::size_t index = 0; index < operands.size(); ++index) {
      if (mapped[index]) aligned[index] = op::mapped_with_rank(operands[index], rank);
    }
    return call(self(), aligned);
  }

  Modes modes(const Specs& operands) const override {
    Specs batches = operands;
    for (Spec& spec : batches) spec.shape.pop_back();
    Modes modes{.linear = Flags(operands.size(), true)};
    modes.results = {add_broadcast_terms(modes, batches)};
    for (Modes::Term& term : modes.operands) term.push_back(modes.add({}));
    modes.results[0].push_back(
        modes.add({.kind = Modes::Kind::fixed, .constant = pairing_.sides()[result_].size}));
    return modes;
  }

 private:
  std::size_t factor_count() const { return pairing_.sides().size() - 1; }
  std::size_t term_of(std::size_t operand) const { return operand < result_ ? operand : operand + 1; }

  Pairing pairing_;
  std::size_t result_;
};

const Registration<BlockProduct> block_product_name("block_product");

}  // namespace
}  // namespace tolva::detail::blocks
