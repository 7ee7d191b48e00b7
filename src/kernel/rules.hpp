// What the operations of element-wise kernels and scans share.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/message.hpp"
#include "kernel/plan.hpp"
#include "tolva/operation.hpp"

namespace tolva::detail::kernel {

using Names = std::vector<std::string>;

/// Views without memory, for the checks.
std::vector<TensorView> views_without_data(std::span<const Spec> specs);

/// The order in memory of the first operand that has this shape and is not expanded.
std::vector<int> leading_order(std::span<const Spec> operands, const Dims& shape);

/// Each binding of the call must be one of these views, or a number that is the same at every launch.
Launcher launcher_for(const ProgramCall& described, Views operands, Views results);

/// The values that are not empty, and the reverse: they are put in the places whose flags are set.
Values without_gaps(const Values& values);
Values spread_over(const Flags& flags, std::span<const Value> values);

/// For the last axis of a result that a reduction leaves with the extent 1.
inline int add_unit_label(Modes& modes) { return modes.add({.kind = Modes::Kind::fixed, .constant = 1}); }

/// Undoes add_axes().
Value drop_axes(const Value& x, int position, int count);

/// The operation in a field, which must be of class T.
template <class T>
const T& operation_in(const Op& op, std::string_view operation, std::string_view role) {
  const auto* found = dynamic_cast<const T*>(&op.operation());
  if (found == nullptr) fail<TypeError>(operation, ": ", role, " but is the operation '", op.name(), "'");
  return *found;
}

}  // namespace tolva::detail::kernel
