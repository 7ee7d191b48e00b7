// What element-wise kernels and scans share between checking a call and running it.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/cache.hpp"
#include "core/function_ref.hpp"
#include "kernel/plan.hpp"

namespace tolva::detail::kernel {

/// The program of the loop that `make` builds, which `key` must determine.
std::shared_ptr<const Program> cached_program(const CacheKey& key, FunctionRef<Loop()> make);

void run(const Program& program, const Problem& problem, const Context& context);

/// The code that run() would use. `target` is "cuda" or "cpu".
std::string print_program(const Program& program, const Problem& problem, std::string_view target);

/// A large contiguous tensor without data, to ask print_program() about.
TensorView sample_tensor(DType dtype, Dims shape);

/// Checks the tensors of one call as they are added, and works out what they have in common.
class Survey {
 public:
  /// Unless `needs_data`, pointers may be null.
  Survey(std::string_view operation, bool needs_data) : operation_(operation), needs_data_(needs_data) {}

  /// Broadcasts shape() with the tensor's modes from `first_mode` on.
  void add(std::string_view name, const TensorView& tensor, int first_mode = 0);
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
  std::vector<TensorView> targets_;
};

bool broadcasts_to(std::span<const std::int64_t> shape, std::span<const std::int64_t> whole);

}  // namespace tolva::detail::kernel
