#include "kernel/call.hpp"

#include <algorithm>

#include "core/layout.hpp"
#include "core/message.hpp"
#include "core/sharing.hpp"
#include "kernel/lexer.hpp"

namespace tolva::detail::kernel {

void CallChecker::check_source(std::string_view name, const TensorView& tensor) {
  const std::string role = quote(name);
  (needs_data_ ? check_input : check_view)(operation_, role, tensor);
  if (is_complex(tensor.dtype)) {
    fail<TypeError>(operation_, ": kernels work on real numbers but ", role, " has type ", tensor.dtype);
  }
  if (device_.value_or(tensor.device) != tensor.device) {
    fail<ValueError>(operation_, ": all tensors must be on one device but ", role, " is on ", tensor.device,
                     " and those before it on ", *device_);
  }
  device_ = tensor.device;
}

void CallChecker::add(std::string_view name, const TensorView& tensor, std::optional<int> time_mode) {
  check_source(name, tensor);
  Dims modes = tensor.shape;
  if (time_mode) modes.erase(modes.begin() + *time_mode);
  for (std::size_t back = 1; back <= std::min(modes.size(), shape_.size()); ++back) {
    const std::int64_t extent = modes[modes.size() - back];
    const std::int64_t known = shape_[shape_.size() - back];
    if (extent == known || extent == 1 || known == 1) continue;
    fail<ValueError>(operation_, ": shapes must broadcast but ", time_mode ? "a step of " : "", quote(name),
                     " has ", format_dims(modes), " against ", format_dims(shape_));
  }
  if (modes.size() > shape_.size()) shape_.insert(shape_.begin(), modes.size() - shape_.size(), 1);
  for (std::size_t mode = 0; mode < modes.size(); ++mode) {
    if (modes[mode] != 1) shape_[shape_.size() - modes.size() + mode] = modes[mode];
  }
}

void CallChecker::promote_with(const TensorView& tensor) {
  promoted_ = promote(promoted_.value_or(tensor.dtype), tensor.dtype);
}

DType CallChecker::result_type(std::optional<DType> chosen) const {
  const DType type = chosen.value_or(promoted_.value_or(DType::float64));
  if (!is_floating(type)) {
    fail<TypeError>(operation_, ": the inputs' type must be float16, bfloat16, float32 or float64 but is ",
                    type);
  }
  return type;
}

void CallChecker::check_target(std::string_view name, const TensorView& tensor,
                               std::span<const std::int64_t> shape) {
  const std::string role = "the result for " + quote(name);
  device_ = device_.value_or(tensor.device);
  check_output(operation_, role, tensor, shape, *device_);
  if (!can_cast(DType::float32, tensor.dtype)) {
    fail<TypeError>(operation_, ": cannot cast ", role, " from floating point to ", tensor.dtype);
  }
  if (is_empty(tensor)) return;
  if (std::ranges::any_of(targets_, [&](const TensorView* other) { return share_memory(*other, tensor); })) {
    fail<ValueError>(operation_, ": results must not share memory but ", role, " overlaps another");
  }
  targets_.push_back(&tensor);
}

void check_count(std::string_view operation, std::string_view what, std::size_t expected,
                 std::size_t received) {
  if (expected != received) {
    fail<ValueError>(operation, ": the number of ", what, " must be ", expected, " but is ", received);
  }
}

void check_index(std::string_view operation, std::string_view what, std::size_t count, std::size_t index) {
  if (index >= count)
    fail<ValueError>(operation, ": the index of ", what, " must be below ", count, " but is ", index);
}

bool broadcasts_to(std::span<const std::int64_t> shape, std::span<const std::int64_t> whole) {
  return shape.size() <= whole.size() &&
         std::ranges::equal(shape, whole.last(shape.size()),
                            [](std::int64_t part, std::int64_t all) { return part == all || part == 1; });
}

}  // namespace tolva::detail::kernel
