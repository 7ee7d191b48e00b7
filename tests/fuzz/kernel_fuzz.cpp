// Any text is refused with a ValueError when the kernel is defined, or can be run, derived and printed.
#include <array>
#include <optional>

#include "tolva/error.hpp"
#include "tolva/kernel.hpp"

namespace {

using tolva::Argument;
using tolva::view;

constexpr std::array<float, 6> values = {-2, -0.5, 0, 0.5, 1, 1e30F};

template <class Kernel, class... Signature>
std::optional<Kernel> define(std::string_view source, const Signature&... signature) {
  try {
    return Kernel(source, signature...);
  } catch (const tolva::ValueError&) {
    return std::nullopt;
  }
}

/// A reduction may leave the result narrow. An error at both widths is a fault.
template <class Run>
void with_either_width(std::int64_t whole, Run run) {
  try {
    run(whole);
  } catch (const tolva::ValueError&) {
    run(1);
  }
}

/// `seeds` are the gradients or tangents that follow x and a. Gives the shape of the result.
tolva::Dims exercise(const tolva::Elementwise& kernel, const std::vector<Argument>& seeds = {}) {
  std::vector<Argument> inputs = {view(values.data(), {6}), 1.5};
  inputs.insert(inputs.end(), seeds.begin(), seeds.end());
  std::array<float, 6> result{};
  const tolva::Dims shape = kernel.output_shape(inputs, 0);
  kernel.run(inputs, std::array{view(result.data(), shape)});
  kernel.source("cuda");
  return shape;
}

void exercise(const tolva::Scan& kernel) {
  std::array<float, 6> result{};
  with_either_width(2, [&](std::int64_t width) {
    kernel.run({.inputs = {view(values.data(), {3, 2})}, .params = {1.5}, .state = {0.0}},
               {.outputs = {view(result.data(), {3, width})}});
  });
  constexpr std::array<int, 2> lengths = {0, 2};
  std::array<float, 12> gradient{};
  // Both sequences have the same values.
  tolva::TensorView sequences = view(values.data(), {3, 2, 2});
  sequences.strides = {2, 0, 1};
  const tolva::ScanArguments padded{
      .inputs = {sequences}, .params = {1.5}, .lengths = view(lengths.data(), {2})};
  with_either_width(2, [&](std::int64_t width) {
    tolva::TensorView seed = sequences;
    seed.shape.back() = width;
    kernel.backward(padded, {}, {.outputs = {seed}}, {.inputs = {view(gradient.data(), {3, 2, 2})}});
  });
  kernel.source("cuda");
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* text, std::size_t size) {
  using Names = std::vector<std::string>;
  const std::string_view source(text, size);
  if (const auto kernel = define<tolva::Elementwise>(source, Names{"x", "a"}, Names{"y"})) {
    const tolva::Dims shape = exercise(*kernel);
    exercise(kernel->backward({true, false}, {true}), {view(values.data(), shape)});
    exercise(kernel->tangent({true, true}), {view(values.data(), {6}), view(values.data(), {1})});
  }
  if (const auto kernel = define<tolva::Scan>(source, tolva::ScanSignature{{"x"}, {"a"}, {"v"}, {"y"}})) {
    exercise(*kernel);
  }
  return 0;
}
