#include "einsum/normalize.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/layout.hpp"
#include "core/message.hpp"
#include "kernel/epilogue.hpp"

namespace tolva::detail::einsum {
namespace {

/// `labels` name the last modes of a shape that the view broadcasts to.
Tensor to_tensor(const TensorView& view, const Labels& labels, int storage) {
  Tensor tensor{storage, view.dtype, {}, view.conj && is_complex(view.dtype), alignment_of(view.data)};
  if (is_empty(view)) return tensor;
  for (int mode = 0; mode < view.rank(); ++mode) {
    if (view.shape[mode] == 1) continue;
    const int label = labels[labels.size() - view.rank() + mode];
    const auto repeat = std::ranges::find(tensor.axes, label, &Axis::label);
    if (repeat != tensor.axes.end()) {
      repeat->stride += view.strides[mode];
    } else {
      tensor.axes.push_back({label, view.strides[mode]});
    }
  }
  std::erase_if(tensor.axes, [](Axis axis) { return axis.stride == 0; });
  std::ranges::stable_sort(tensor.axes, std::greater(), [](Axis axis) { return std::abs(axis.stride); });
  return tensor;
}

void check_result(const Call& call, const Problem& problem, DType dtype) {
  const Device device = call.operands.front().device;
  byte_count("einsum", problem.shape, dtype);
  TensorView out = call.out;
  alignas(16) static char anywhere = 0;  // A plan may be made before its result has memory.
  if (out.data == nullptr) out.data = &anywhere;
  check_output("einsum", "out", out, problem.shape, device);
  if (!can_cast(dtype, out.dtype)) {
    fail<TypeError>("einsum: the result cannot be cast from ", dtype, " to out's ", out.dtype,
                    " by the same_kind rule");
  }
  if (!call.options.epilogue) return;
  for (const DType type : {dtype, out.dtype}) {
    kernel::check_epilogue("einsum", call.options.epilogue, problem.shape, type, device);
  }
}

Labels distinct_output_labels(Problem& problem) {
  Labels labels;
  for (const int label : problem.output) {
    if (std::ranges::count(labels, label) == 0) {
      labels.push_back(label);
      continue;
    }
    labels.push_back(static_cast<int>(problem.extents.size()));
    problem.extents.push_back(problem.extents[label]);
    problem.names.push_back(problem.names[label] + "'");
  }
  return labels;
}

Network to_network(const Call& call, const Normalized& form) {
  Network network{{}, {}, form.problem.extents, {call.entries.begin(), call.entries.end()}};
  for (std::size_t operand = 0; operand < call.operands.size(); ++operand) {
    std::ranges::sort(network.inputs.emplace_back(form.arguments[operand].labels()));
  }
  for (int label = 0; label < std::ssize(network.extents); ++label) {
    if (std::ranges::count(form.problem.output, label) > 0) network.output.push_back(label);
  }
  return network;
}

}  // namespace

bool Tensor::has(int label) const { return std::ranges::find(axes, label, &Axis::label) != axes.end(); }

Labels Tensor::labels() const {
  Labels labels;
  for (const Axis axis : axes) labels.push_back(axis.label);
  return labels;
}

double Tensor::size(const Dims& extents) const {
  double size = 1;
  for (const Axis axis : axes) size *= static_cast<double>(extents[axis.label]);
  return size;
}

void Tensor::fix_strides(const Dims& extents) {
  packed = false;
  std::int64_t stride = 1;
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    axis->stride = stride;
    stride *= extents[axis->label];
  }
}

Normalized normalize(const Call& call) {
  Normalized form{make_problem(call.equation, call.operands), computation_type(call.operands, call.options)};
  Problem& problem = form.problem;
  check_result(call, problem, form.dtype);
  form.out_labels = distinct_output_labels(problem);
  for (std::size_t index = 0; index < call.argument_count(); ++index) {
    const Labels& labels = index < call.operands.size() ? problem.inputs[index] : form.out_labels;
    form.arguments.push_back(to_tensor(call.argument(index), labels, static_cast<int>(index)));
  }
  form.network = to_network(call, form);

  std::vector<bool> present(problem.extents.size());
  for (const int label : form.out_labels) present[label] = true;
  for (const Labels& input : form.network.inputs) {
    for (const int label : input) present[label] = true;
  }
  for (std::size_t label = 0; label < present.size(); ++label) {
    form.sums_nothing |= problem.extents[label] == 0;
    if (present[label]) continue;
    form.multiplicity.value *= static_cast<double>(problem.extents[label]);
    form.multiplicity.wrapped *= static_cast<std::uint64_t>(problem.extents[label]);
  }
  return form;
}

}  // namespace tolva::detail::einsum
