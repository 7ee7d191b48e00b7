// The operation `elementwise`. A derivative of it is another such kernel, so one class serves all.
#include <algorithm>

#include "kernel/elementwise.hpp"
#include "kernel/epilogue.hpp"
#include "kernel/ops.hpp"
#include "kernel/rules.hpp"
#include "op/arena.hpp"
#include "op/graph.hpp"
#include "op/views.hpp"

namespace tolva::detail::kernel {
namespace {

class ElementwiseOperation : public Operation {
 public:
  explicit ElementwiseOperation(const Fields& fields)
      : source_(fields.get<std::string>("source")),
        kernel_(define_elementwise(source_, fields.get<Names>("inputs"), fields.get<Names>("outputs"))),
        dtype_(fields.get<std::optional<DType>>("dtype")),
        like_(kernel_.outputs.size()) {}

  Specs results(const Specs& operands) const override {
    const std::vector<TensorView> views = views_without_data(operands);
    const Bindings inputs(views.begin(), views.end());
    const CallChecker checker = check_inputs(kernel_, inputs, false);
    const std::optional<Rows> rows = find_rows(kernel_, inputs, checker.shape());
    const Spec whole{
        checker.result_type(dtype_), checker.shape(), {}, leading_order(operands, checker.shape())};
    Specs specs;
    for (const std::optional<int> like : like_) {
      Spec spec = like ? operands[*like] : whole;
      spec.is_number = false;
      if (rows && !like) spec.shape = rows->shape_of(kernel_.function.as_wide_as[specs.size()], spec.shape);
      specs.push_back(std::move(spec));
    }
    return specs;
  }

  Launcher compile(Views operands, Views results) const override {
    return launcher_for(describe_call(kernel_, {operands.begin(), operands.end()}, results, dtype_), operands,
                        results);
  }

  Values vjp(const Primal& primal, const Values& gradients, const Flags& wanted) const override {
    const Op backward("elementwise_vjp", {{"of", self()}, {"wanted", wanted}, {"given", present(gradients)}});
    return spread_over(wanted, call(backward, followed_by(primal.operands, gradients)));
  }

  Values jvp(const Primal& primal, const Values& tangents) const override {
    const Op tangent("elementwise_jvp", {{"of", self()}, {"given", present(tangents)}});
    return call(tangent, followed_by(primal.operands, tangents));
  }

  std::optional<Values> batch(const Values& operands, const Flags& mapped) const override {
    const Value& leader = operands[op::places_of(mapped).front()];
    const auto example_rank = [&](std::size_t index) {
      return operands[index].rank() - (mapped[index] ? 1 : 0);
    };
    int rank = 0;
    for (std::size_t index = 0; index < operands.size(); ++index) rank = std::max(rank, example_rank(index));
    if (kernel_.function.reduces()) check_reducible(elementwise_name, rank);
    Values aligned = operands;
    for (int index = 0; index < std::ssize(operands); ++index) {
      // Each example has its own gradient of an operand that they share.
      if (!mapped[index] && std::ranges::count(like_, index) == 0) continue;
      aligned[index] =
          op::mapped_with_rank(op::with_mapped_axis(operands[index], mapped[index], leader), rank);
    }
    Values made = call(self(), aligned);
    for (std::size_t index = 0; index < made.size(); ++index) {
      if (const std::optional<int> like = like_[index])
        made[index] = drop_axes(made[index], 1, rank - example_rank(*like));
    }
    return made;
  }

  Modes modes(const Specs& operands) const override {
    Modes modes;
    const Modes::Term whole = add_broadcast_terms(modes, operands);
    for (const std::optional<int> like : like_) modes.results.push_back(like ? modes.operands[*like] : whole);
    if (kernel_.function.reduces()) keep_rows_whole(modes, whole, operands);
    return modes;
  }

  const ElementwiseState& kernel() const { return kernel_; }

  /// The fields that define it, unless it is a derivative or has a type.
  std::optional<Fields> plain_definition() const {
    if (source_.empty() || dtype_) return {};
    return Fields{{"source", source_}, {"inputs", kernel_.inputs}, {"outputs", kernel_.outputs}};
  }

  /// The vjp or the jvp of the operation in the field `of`.
  ElementwiseOperation(const Fields& fields, bool is_reverse) {
    const Op of = fields.get<Op>("of");
    const auto& original =
        operation_in<ElementwiseOperation>(of, elementwise_name, "`of` must be element-wise");
    const auto given = fields.get<Flags>("given");
    dtype_ = original.dtype_;
    if (is_reverse) {
      const auto wanted = fields.get<Flags>("wanted");
      kernel_ = backward_of(original.kernel_, wanted, given);
      for (const int place : op::places_of(wanted)) like_.emplace_back(place);
      if (like_.empty()) fail<ValueError>(elementwise_name, ": a gradient must be wanted but none is");
    } else {
      kernel_ = tangent_of(original.kernel_, given);
      like_ = original.like_;
    }
  }

 private:
  void keep_rows_whole(Modes& modes, const Modes::Term& whole, const Specs& operands) const {
    const Specs made = results(operands);
    modes.labels[whole.back()].kind = Modes::Kind::whole;
    for (std::size_t index = 0; index < made.size(); ++index) {
      if (!like_[index] && !is_wide(made[index].shape)) modes.results[index].back() = add_unit_label(modes);
    }
  }

  static Values followed_by(Values operands, const Values& seeds) {
    for (const Value& seed : without_gaps(seeds)) operands.push_back(seed);
    return operands;
  }

  std::string source_;
  ElementwiseState kernel_;
  std::optional<DType> dtype_;
  /// For each result, the operand whose shape and type it has. Without one it has those of the whole call.
  std::vector<std::optional<int>> like_;
};

const Registration<ElementwiseOperation> elementwise_registration(elementwise_name);
const Registration<ElementwiseOperation, true> elementwise_vjp_registration("elementwise_vjp");
const Registration<ElementwiseOperation, false> elementwise_jvp_registration("elementwise_jvp");

Op named_epilogue(std::string_view name) {
  return {elementwise_name,
          {{"source", epilogue_source(name)}, {"inputs", Names{"x"}}, {"outputs", Names{"y"}}}};
}

}  // namespace

Values apply_source(std::string_view source, const NamedValues& inputs, const Names& outputs,
                    std::optional<DType> dtype) {
  Names names;
  Values values;
  for (const auto& [name, value] : inputs) {
    names.push_back(name);
    values.push_back(value);
  }
  return call(
      {elementwise_name, {{"source", source}, {"inputs", names}, {"outputs", outputs}, {"dtype", dtype}}},
      values);
}

Value apply_source(std::string_view source, const NamedValues& inputs, std::optional<DType> dtype) {
  return apply_source(source, inputs, Names{"y"}, dtype)[0];
}

EpilogueField::EpilogueField(std::string_view operation, const Field& field)
    : operation_(operation), field_(field) {
  if (field.is_empty()) return;
  const auto* name = std::get_if<std::string>(&field.content());
  const Op op = name != nullptr ? named_epilogue(*name) : field.as<Op>("epilogue");
  const auto& elementwise =
      operation_in<ElementwiseOperation>(op, operation, "an epilogue must be element-wise");
  check_fusable(operation, elementwise.kernel());
  const std::optional<Fields> definition = elementwise.plain_definition();
  if (!definition || definition->get<Names>("outputs").size() != 1) {
    fail<ValueError>(operation, ": an epilogue must be an `elementwise` of one output and without a type");
  }
  definition_ = *definition;
  kernel_.emplace(definition_.get<std::string>("source"), definition_.get<Names>("inputs"),
                  definition_.get<Names>("outputs"));
  for (const std::string_view known : {"relu", "gelu", "silu"}) {
    if (op == named_epilogue(known)) name_ = known;
  }
}

bool EpilogueField::needs_unrounded(DType dtype) const {
  return kernel_ && name_ != "relu" && (dtype == DType::float16 || dtype == DType::bfloat16);
}

void EpilogueField::check(const Spec& result, std::span<const Spec> arguments) const {
  check_count(operation_, "arguments bound to the epilogue", argument_count(), arguments.size());
  std::vector<TensorView> views = views_without_data(arguments);
  // Op::results() compares the devices.
  for (TensorView& argument : views) argument.device = {};
  check_epilogue(operation_, bind(views), result.shape, result.dtype, {});
}

Epilogue EpilogueField::bind(Views arguments) const {
  if (!kernel_) return {};
  std::vector<Argument> bound;
  bound.reserve(arguments.size());
  for (const TensorView& argument : arguments) {
    if (argument.is_number) {
      bound.emplace_back(op::has_memory(argument) ? number_at(argument.data) : 0);
    } else {
      bound.emplace_back(argument);
    }
  }
  return kernel_->bind(bound);
}

Value EpilogueField::apply(const Value& result, std::span<const Value> arguments, DType dtype) const {
  if (!kernel_) return cast(result, dtype);
  Values operands(arguments.begin(), arguments.end());
  check({dtype, result.shape()}, specs_of(operands));
  operands.insert(operands.begin(), result);
  return call({elementwise_name, Fields(definition_).set("dtype", dtype)}, operands)[0];
}

}  // namespace tolva::detail::kernel
