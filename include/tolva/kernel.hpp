// Fused kernels, written as a few lines of C and generated at run time. docs/kernels.md defines the language.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tolva/context.hpp"
#include "tolva/dtype.hpp"
#include "tolva/export.hpp"
#include "tolva/tensor.hpp"

namespace tolva {

namespace detail::kernel {
struct ElementwiseState;
struct ScanState;
class EpilogueProgram;
}  // namespace detail::kernel

inline constexpr std::size_t max_source_bytes = std::size_t{64} << 10;
inline constexpr int max_nesting = 200;

/// What a kernel reads: a tensor, or a number that is passed by value and never causes a compile.
class Argument {
 public:
  Argument(double value = 0) : scalar_(value) {}
  Argument(TensorView tensor) : tensor_(std::move(tensor)), is_scalar_(false) {}

  bool is_scalar() const { return is_scalar_; }
  double scalar() const { return scalar_; }
  /// Of rank 0 and without data for a number.
  const TensorView& tensor() const { return tensor_; }

 private:
  TensorView tensor_;
  double scalar_ = 0;
  bool is_scalar_ = true;
};

class Epilogue;

/// A function of each element of inputs that broadcast. Copies share their state, and any number of threads
/// may run one kernel at once.
class TOLVA_API Elementwise {
 public:
  /// Bad source is a ValueError that gives line and column.
  Elementwise(std::string_view source, std::vector<std::string> inputs, std::vector<std::string> outputs);

  const std::vector<std::string>& inputs() const;
  const std::vector<std::string>& outputs() const;

  /// The shape that the inputs broadcast to. No data is read.
  Dims shape(std::span<const Argument> inputs) const;

  /// The shape of one output. It is shape(), unless a reduction leaves it with the extent 1 at its end.
  Dims output_shape(std::span<const Argument> inputs, std::size_t output) const;

  /// `dtype` is the type of the results before they are cast into `outputs`, by default the promoted type of
  /// the tensors in `inputs`. Arithmetic is in float64 if that is float64, and else in float32.
  void run(std::span<const Argument> inputs, std::span<const TensorView> outputs, const Context& context = {},
           std::optional<DType> dtype = {}) const;

  /// The kernel from the inputs, and then a gradient for each output in `given`, to the gradient of each
  /// input in `wanted`. Its outputs may have any shape that broadcasts to shape(), and are summed down to it.
  Elementwise backward(const std::vector<bool>& wanted, const std::vector<bool>& given) const;

  /// The kernel from the inputs, and then a tangent for each input in `given`, to the tangent of each output.
  Elementwise tangent(const std::vector<bool>& given) const;

  /// This kernel as an epilogue, with `arguments` for every input but the first. It must have no reduction.
  Epilogue bind(std::span<const Argument> arguments = {}) const;

  /// The code generated for large contiguous tensors. `target` is "cuda" or "cpu".
  std::string source(std::string_view target, DType dtype = DType::float32) const;

 private:
  explicit Elementwise(std::shared_ptr<const detail::kernel::ElementwiseState> state);

  std::shared_ptr<const detail::kernel::ElementwiseState> state_;
};

/// A function applied to each element of a result before it is stored. It borrows the tensors bound to it,
/// which broadcast against the result. The default does nothing.
class TOLVA_API Epilogue {
 public:
  Epilogue() = default;

  /// "relu", "gelu" (the erf form) or "silu".
  static Epilogue named(std::string_view name);
  static Epilogue relu() { return named("relu"); }
  static Epilogue gelu() { return named("gelu"); }
  static Epilogue silu() { return named("silu"); }

  explicit operator bool() const { return program_ != nullptr; }

  /// The bound tensors and the bound numbers, each in the order of the kernel's inputs.
  const std::vector<TensorView>& tensors() const { return tensors_; }
  const std::vector<double>& scalars() const { return scalars_; }
  const std::shared_ptr<const detail::kernel::EpilogueProgram>& program() const { return program_; }

  /// The same function with as many other tensors in place of tensors().
  Epilogue with_tensors(std::vector<TensorView> tensors) const {
    Epilogue rebound = *this;
    rebound.tensors_ = std::move(tensors);
    return rebound;
  }

 private:
  friend class Elementwise;

  std::shared_ptr<const detail::kernel::EpilogueProgram> program_;
  std::vector<TensorView> tensors_;
  std::vector<double> scalars_;
};

struct ScanSignature {
  std::vector<std::string> inputs{};
  std::vector<std::string> params{};
  std::vector<std::string> state{};
  /// May name a state, to get it at every step.
  std::vector<std::string> outputs{};
  /// Whether the loop runs from the last step to the first.
  bool reverse = false;
  /// The mode that is time, in each input and each output. A negative one counts from the end.
  int axis = 0;
};

/// A step is an input without its time. Params and initial states broadcast against one step.
struct ScanArguments {
  std::vector<TensorView> inputs{};
  std::vector<Argument> params{};
  std::vector<Argument> state{};
  /// The type of the outputs, by default the promoted type of `inputs`. Arithmetic is in float64 if that is
  /// float64, and else in float32.
  std::optional<DType> dtype{};
  /// Integers whose modes line up with the leading modes of a step. Past its length an element keeps its
  /// state, and its outputs are 0. A length below 0 or beyond the sequence is a ValueError, or NaN on a GPU.
  std::optional<TensorView> lengths{};
};

/// One entry for each name of a kind, or none at all. What is left out is not computed, or counts as 0.
using OptionalTensors = std::vector<std::optional<TensorView>>;

/// The results of a scan, or their gradients.
struct ScanResults {
  OptionalTensors outputs{};
  OptionalTensors state{};
};

/// Each has the shape of its argument, and is summed over the modes that the argument is broadcast along.
struct ScanGradients {
  OptionalTensors inputs{};
  OptionalTensors params{};
  OptionalTensors state{};
};

/// A loop over time whose step is a function of each element. Shared and thread-safe as Elementwise is.
class TOLVA_API Scan {
 public:
  /// The backward pass recomputes states from a checkpoint taken after every so many steps.
  static constexpr int checkpoint_interval = 8;

  /// Bad source is a ValueError that gives line and column.
  Scan(std::string_view source, ScanSignature signature);

  const ScanSignature& signature() const;

  /// The shape that the steps broadcast to, with time at the signature's `axis`. No data is read.
  Dims shape(const ScanArguments& arguments) const;

  /// The shape of one output, and of one final state. They are shape(), with time and without it, unless a
  /// reduction leaves a step of that result with the extent 1 at its end.
  Dims output_shape(const ScanArguments& arguments, std::size_t output) const;
  Dims state_shape(const ScanArguments& arguments, std::size_t state) const;

  /// The shape of the checkpoints of any one state.
  Dims checkpoint_shape(const ScanArguments& arguments) const;

  /// To prepare for backward(), pass for each state a tensor of checkpoint_shape() in the arithmetic's type.
  void run(const ScanArguments& arguments, const ScanResults& results,
           std::span<const TensorView> checkpoints = {}, const Context& context = {}) const;

  /// Takes the arguments and checkpoints of a run(), and the gradients of its results.
  void backward(const ScanArguments& arguments, std::span<const TensorView> checkpoints,
                const ScanResults& result_gradients, const ScanGradients& gradients,
                const Context& context = {}) const;

  /// The code of both passes for large contiguous tensors. `target` is "cuda" or "cpu".
  std::string source(std::string_view target, DType dtype = DType::float32) const;

 private:
  const detail::kernel::ScanState& state_for(const ScanArguments& arguments) const;

  std::shared_ptr<const detail::kernel::ScanState> state_;
  std::shared_ptr<const detail::kernel::ScanState> state_with_lengths_;
};

}  // namespace tolva
