// A call of a loop, and the checks that element-wise kernels and scans share.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "tolva/kernel.hpp"

namespace tolva::detail::kernel {

/// What a port is connected to: an array, or a number. It borrows the view.
struct Binding {
  Binding(const TensorView& view) : tensor(&view) {}
  Binding(const Argument& argument)
      : tensor(argument.is_scalar() ? nullptr : &argument.tensor()), scalar(argument.scalar()) {}

  bool is_number() const { return tensor == nullptr || tensor->is_number; }
  /// Of the array's first element, or of the number as a double.
  void* address() const { return tensor != nullptr ? tensor->data : const_cast<double*>(&scalar); }

  const TensorView* tensor;
  double scalar = 0;
  /// Whether its modes line up with the first modes of the call's shape, not with the last.
  bool leads = false;
};

using Bindings = std::vector<Binding>;

/// A checked call. Each tensor broadcasts to `shape`, and one that is written is summed down from it.
struct LoopCall {
  std::string_view operation;
  /// Whether the tensors of ports that have time have it as a mode, besides those in `shape`.
  bool timed = false;
  /// Which mode that is, from the end if negative. In checkpoints it is always the first.
  int time_axis = 0;
  bool reverse = false;
  std::int64_t steps = 1;
  Dims shape;
  bool in_double = false;
  Device device;
  Bindings bindings;
};

/// Checks the tensors of one call as they are added, and works out what they have in common.
class CallChecker {
 public:
  /// Unless `needs_data`, pointers may be null.
  CallChecker(std::string_view operation, bool needs_data) : operation_(operation), needs_data_(needs_data) {}

  /// Broadcasts shape() with the tensor's modes, apart from that of its time.
  void add(std::string_view name, const TensorView& tensor, std::optional<int> time_mode = {});
  /// Lets the tensor's type take part in result_type().
  void promote_with(const TensorView& tensor);

  /// Checks a tensor that is only read.
  void check_source(std::string_view name, const TensorView& tensor);
  void check_target(std::string_view name, const TensorView& tensor, std::span<const std::int64_t> shape);

  const Dims& shape() const { return shape_; }
  Device device() const { return device_.value_or(Device::cpu()); }
  DType result_type(std::optional<DType> chosen) const;

 private:
  std::string_view operation_;
  bool needs_data_;
  Dims shape_;
  std::optional<Device> device_;
  std::optional<DType> promoted_;
  std::vector<const TensorView*> targets_;
};

constexpr int from_front(int axis, int rank) { return axis < 0 ? axis + rank : axis; }

void check_count(std::string_view operation, std::string_view what, std::size_t expected,
                 std::size_t received);
void check_index(std::string_view operation, std::string_view what, std::size_t count, std::size_t index);

bool broadcasts_to(std::span<const std::int64_t> shape, std::span<const std::int64_t> whole);

}  // namespace tolva::detail::kernel
