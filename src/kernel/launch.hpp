// Runs the plan of a loop on either device.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "core/cache.hpp"
#include "core/function_ref.hpp"
#include "kernel/cpu/interpreter.hpp"
#include "kernel/gpu/launch.hpp"
#include "kernel/plan.hpp"

namespace tolva::detail::kernel {

/// The program of the loop that `make` builds, which `key` must determine.
std::shared_ptr<const Program> cached_program(const CacheKey& key, FunctionRef<Loop()> make);

/// A call with everything decided but its addresses and numbers. Any number of threads may launch it.
class LoopLauncher {
 public:
  explicit LoopLauncher(const ProgramCall& described);

  std::size_t workspace_bytes() const { return workspace_bytes_; }

  /// `address(port)` is what Binding::address() would give.
  void launch(FunctionRef<void*(std::size_t)> address, std::byte* workspace, void* stream) const;

 private:
  /// So many bytes from the address of a port, or from the start of the workspace.
  struct Place {
    std::optional<std::size_t> port;
    std::ptrdiff_t offset = 0;
  };
  struct Sum {
    SumStage stage;
    bool in_double;
  };
  struct Step {
    std::variant<CpuPass, GpuPass, Sum> work;
    std::vector<Place> places;
  };

  void add_pass(const std::shared_ptr<const Program>& program, Pass pass, std::vector<Place> places);
  void add_loop(const std::shared_ptr<const Program>& program, const LoopCall& call);
  void add_delivery(StagedResult result);
  void add_zeros(const LoopCall& call, std::size_t port);

  Device device_;
  std::vector<Step> steps_;
  std::size_t workspace_bytes_ = 0;
};

/// Plans a call and launches it once.
void run(const ProgramCall& described, const Context& context);

/// The code that run() would use. `target` is "cuda" or "cpu".
std::string print_program(const Program& program, const LoopCall& call, std::string_view target);

/// The length of a row in such a call.
inline constexpr std::int64_t sample_row = 1024;

/// A large contiguous tensor without data, to ask print_program() about.
TensorView sample_tensor(DType dtype, Dims shape);

}  // namespace tolva::detail::kernel
