#include "einsum/stages.hpp"

#include <algorithm>
#include <numeric>

#include "einsum/arrange.hpp"
#include "einsum/order/search.hpp"

namespace tolva::detail::einsum {
namespace {

/// The gradient of a fused factor repeats the stage's arithmetic, so the fusion must save much more than
/// usual.
constexpr double least_saving_with_gradients = 0.25;

}  // namespace

std::vector<Stage> find_stages(const Equation& equation, std::span<const TensorView> operands,
                               std::span<const std::int64_t> entries, const EinsumOptions& options) {
  const TensorView out = outline_of_result(equation, operands, options);
  const Call call{equation, operands, entries, {}, out, options};
  const Normalized form = normalize(call);
  const CostModel model(out.device, form.dtype, options.precision);
  const Tree tree(form.network, model, *find_order(form.network, model, options, false));
  const ScheduleChoices choices{.fuses = std::vector<bool>(tree.size(), true),
                                .least_saving = least_saving_with_gradients};
  Schedule schedule = make_schedule(call, form, tree, choices);
  arrange_temporaries(schedule, form.problem.extents, model);

  // A cast or a sum inside one operand is left to the stage that reads it.
  std::vector<int> sources(schedule.tensors.size());
  std::iota(sources.begin(), sources.end(), 0);
  std::vector<int> current(sources.begin(), sources.begin() + std::ssize(operands));
  std::vector<Stage> stages;
  for (const Pass& pass : schedule.passes) {
    if (pass.node < 0) {
      if (!pass.inputs.empty()) sources[pass.output] = sources[pass.inputs.front()];
      continue;
    }
    Stage& stage = stages.emplace_back(Stage{{}, schedule.tensors[pass.output].labels()});
    for (const int tensor : pass.tensors()) {
      if (tensor == pass.output) continue;
      stage.positions.push_back(
          static_cast<int>(std::ranges::find(current, sources[tensor]) - current.begin()));
    }
    std::ranges::sort(stage.positions, std::greater());
    for (const int position : stage.positions) current.erase(current.begin() + position);
    std::ranges::reverse(stage.positions);
    current.push_back(pass.output);
  }
  if (stages.empty()) stages.push_back({current, {}});
  return stages;
}

}  // namespace tolva::detail::einsum
