#include "tolva/einsum.hpp"

#include <utility>

#include "core/layout.hpp"
#include "core/message.hpp"
#include "einsum/program_cache.hpp"

namespace tolva {
namespace detail::einsum {
namespace {

/// Operands that may be sparse, in the form of a Call.
struct SplitOperands {
  explicit SplitOperands(std::span<const Operand> operands) {
    for (const Operand& operand : operands) {
      const auto* matrix = std::get_if<tolva::sparse::Matrix>(&operand);
      if (matrix == nullptr) {
        views.push_back(std::get<TensorView>(operand));
        continue;
      }
      // The planner never follows these strides; they only say that the matrix varies along both modes.
      views.push_back({nullptr,
                       matrix->dtype(),
                       matrix->device(),
                       {matrix->shape().rows, matrix->shape().columns},
                       {1, 1}});
      matrices.resize(operands.size());
      matrices[views.size() - 1] = matrix;
    }
  }

  std::vector<TensorView> views;
  std::vector<const tolva::sparse::Matrix*> matrices;
};

using Matrices = std::span<const tolva::sparse::Matrix* const>;

void run_once(Call call, const Context& context) { run(*find_program(call), call, context); }

}  // namespace

class PlanState {
 public:
  PlanState(Equation equation, std::span<const TensorView> operands, Matrices matrices, EinsumOptions options)
      : equation_(std::move(equation)),
        options_(std::move(options)),
        operands_(operands.begin(), operands.end()) {
    Dims shape = make_problem(equation_, operands).shape;
    const DType dtype = computation_type(operands, options_);
    byte_count("einsum", shape, dtype);
    const TensorView out{nullptr, dtype, operands.front().device, shape, contiguous_strides(shape)};
    Call call = make_call(operands, matrices, out, 1, 0);
    program_ = find_program(call);
    key_ = layout_key(call);
    workspace_bytes_ = einsum::workspace_bytes(*program_, call, {});
  }

  Call make_call(std::span<const TensorView> operands, Matrices matrices, const TensorView& out, Scalar alpha,
                 Scalar beta) const {
    return {equation_, operands, matrices, out, options_, alpha, beta};
  }

  /// The plan's own program needs no lock, and stays when the cache moves on.
  void run(Call call, const Context& context) const {
    if (layout_key(call).bytes() == key_.bytes() && !out_overlaps_input(call)) {
      return einsum::run(*program_, call, context);
    }
    check(call.operands);
    run_once(call, context);
  }

  void check(std::span<const TensorView> operands) const {
    if (operands.size() != operands_.size()) {
      fail<ValueError>("einsum: the plan is for ", operands_.size(), " operands but got ", operands.size());
    }
    for (std::size_t index = 0; index < operands.size(); ++index) {
      const TensorView& planned = operands_[index];
      const TensorView& given = operands[index];
      if (given.shape != planned.shape) {
        fail<ValueError>("einsum: the plan is for shape ", format_dims(planned.shape), " in operand ", index,
                         " but got ", format_dims(given.shape));
      }
      if (given.dtype != planned.dtype) {
        fail<TypeError>("einsum: the plan is for ", planned.dtype, " in operand ", index, " but got ",
                        given.dtype);
      }
      if (given.device != planned.device) {
        fail<ValueError>("einsum: the plan is for ", planned.device, " but operand ", index, " is on ",
                         given.device);
      }
    }
  }

  const Program& program() const { return *program_; }
  std::size_t workspace_bytes() const { return workspace_bytes_; }

 private:
  Equation equation_;
  EinsumOptions options_;
  std::vector<TensorView> operands_;  ///< For their shapes, types and device alone.
  std::shared_ptr<const Program> program_;
  CacheKey key_;
  std::size_t workspace_bytes_ = 0;
};

}  // namespace detail::einsum

using detail::einsum::PlanState;
using detail::einsum::SplitOperands;

Dims einsum_shape(const Equation& equation, std::span<const TensorView> operands) {
  return detail::einsum::find_shape(equation, operands);
}

Dims einsum_shape(const Equation& equation, std::span<const Operand> operands) {
  return einsum_shape(equation, SplitOperands(operands).views);
}

void einsum(const Equation& equation, std::span<const TensorView> operands, const TensorView& out,
            Scalar alpha, Scalar beta, const EinsumOptions& options, const Context& context) {
  detail::einsum::run_once({equation, operands, {}, out, options, alpha, beta}, context);
}

void einsum(const Equation& equation, std::span<const Operand> operands, const TensorView& out, Scalar alpha,
            Scalar beta, const EinsumOptions& options, const Context& context) {
  const SplitOperands split(operands);
  detail::einsum::run_once({equation, split.views, split.matrices, out, options, alpha, beta}, context);
}

Plan::Plan(const Equation& equation, std::span<const TensorView> operands, const EinsumOptions& options)
    : state_(std::make_shared<const PlanState>(equation, operands, detail::einsum::Matrices(), options)) {}

Plan::Plan(const Equation& equation, std::span<const Operand> operands, const EinsumOptions& options) {
  const SplitOperands split(operands);
  state_ = std::make_shared<const PlanState>(equation, split.views, split.matrices, options);
}

void Plan::run(std::span<const TensorView> operands, const TensorView& out, Scalar alpha, Scalar beta,
               const Context& context) const {
  state_->run(state_->make_call(operands, {}, out, alpha, beta), context);
}

void Plan::run(std::span<const Operand> operands, const TensorView& out, Scalar alpha, Scalar beta,
               const Context& context) const {
  const SplitOperands split(operands);
  state_->run(state_->make_call(split.views, split.matrices, out, alpha, beta), context);
}

const Dims& Plan::shape() const { return state_->program().form.problem.shape; }
DType Plan::dtype() const { return state_->program().form.dtype; }
const Path& Plan::path() const { return state_->program().path; }
double Plan::flops() const { return state_->program().flops; }
std::size_t Plan::workspace_bytes() const { return state_->workspace_bytes(); }
std::string Plan::describe() const { return detail::einsum::describe(state_->program()); }

std::size_t Plan::workspace_bytes(std::span<const TensorView> operands, const TensorView& out,
                                  Scalar beta) const {
  state_->check(operands);
  detail::einsum::Call call = state_->make_call(operands, {}, out, 1, beta);
  return detail::einsum::find_program(call)->workspace_bytes;
}

}  // namespace tolva
