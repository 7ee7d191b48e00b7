#include "tolva/kernel.hpp"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <thread>
#include <vector>

#include "kernel/epilogue.hpp"
#include "tolva/error.hpp"

namespace tolva {
namespace {

template <class T>
std::vector<T> ramp(int count, double first, double step) {
  std::vector<T> values(count);
  for (int index = 0; index < count; ++index) values[index] = static_cast<T>(first + step * index);
  return values;
}

template <class T>
void check_functions(double tolerance) {
  const std::vector<std::pair<const char*, double (*)(double)>> functions = {
      {"y = floor(x) + 2 * ceil(-x) + 4 * round(x);",
       [](double x) { return std::floor(x) + 2 * std::ceil(-x) + 4 * std::rint(x); }},
      {"y = sqrt(x) + rsqrt(x) + abs(-x);", [](double x) { return std::sqrt(x) + 1 / std::sqrt(x) + x; }},
      {"y = exp(x) + expm1(-x);", [](double x) { return std::exp(x) + std::expm1(-x); }},
      {"y = 9 + log(x) + log1p(x);", [](double x) { return 9 + std::log(x) + std::log1p(x); }},
      {"y = 3 + sin(x) + cos(x) + atan(x);",
       [](double x) { return 3 + std::sin(x) + std::cos(x) + std::atan(x); }},
      {"y = tanh(x) + erf(x) + sigmoid(x);",
       [](double x) { return std::tanh(x) + std::erf(x) + 1 / (1 + std::exp(-x)); }},
      {"y = exp2(x) + log2(x + 1) + sinh(x) + cosh(x);",
       [](double x) { return std::exp2(x) + std::log2(x + 1) + std::sinh(x) + std::cosh(x); }},
      {"y = tan(x);", [](double x) { return std::tan(x); }},
      {"y = atan2(x, 3 - x);", [](double x) { return std::atan2(x, 3 - x); }},
      {"y = pow(x, x);", [](double x) { return std::pow(x, x); }},
      {"y = x > 1 && x <= 3 || x == 5 ? min(x, 2) : max(x, 4);",
       [](double x) { return (x > 1 && x <= 3) || x == 5 ? std::fmin(x, 2) : std::fmax(x, 4); }}};
  const std::vector<T> x = ramp<T>(101, 0.0625, 0.0625);
  std::vector<T> y(x.size());
  for (const auto& [source, exact] : functions) {
    Elementwise(source, {"x"}, {"y"})
        .run(std::array<Argument, 1>{view(x.data(), {101})}, std::array{view(y.data(), {101})});
    for (std::size_t index = 0; index < x.size(); ++index) {
      ASSERT_NEAR(y[index], exact(x[index]), tolerance * std::abs(exact(x[index]))) << source << x[index];
    }
  }
}

TEST(Elementwise, FunctionsMatchTheStandardLibrary) {
  check_functions<float>(1e-6);
  check_functions<double>(2e-15);
}

TEST(Elementwise, HalfTypesAndSummedGradients) {
  const Elementwise scale("y = a * x;", {"x", "a"}, {"y"});
  const std::vector<Half> x(3001, Half{0x3c00});
  std::vector<BFloat16> y(x.size());
  const TensorView ones = view(x.data(), {3001});
  scale.run(std::array<Argument, 2>{ones, 2.0}, std::array{view(y.data(), {3001})});
  EXPECT_EQ(y.back().bits, 0x4000);
  float total = 0;
  scale.backward({false, true}, {true})
      .run(std::array<Argument, 3>{ones, 2.0, ones}, std::array{view(&total, {})});
  EXPECT_EQ(total, 3001);
  EXPECT_THROW(scale.run(std::array<Argument, 2>{ones, 2.0}, std::array{view(&total, {})}), ValueError);
}

TEST(Epilogue, AppliesInPlaceToAnyLength) {
  const Elementwise affine("y = max(x * scale + bias, floor);", {"x", "scale", "bias", "floor"}, {"y"});
  for (const int count : {0, 1, 63, 64, 700}) {
    const std::vector<float> bias = ramp<float>(count, 0, 2);
    std::vector<float> values = ramp<float>(count + 1, -5, 1);
    const Epilogue epilogue = affine.bind(std::array<Argument, 3>{3.0, view(bias.data(), {count}), -1.0});
    const float* tensors = bias.data();
    epilogue.program()->apply(values.data(), count, &tensors, epilogue.scalars().data());
    for (int index = 0; index < count; ++index) ASSERT_EQ(values[index], std::max(5 * index - 15, -1));
    EXPECT_EQ(values.back(), count - 5);
  }
  double x = 1;
  Epilogue::gelu().program()->apply(&x, 1, nullptr, nullptr);
  EXPECT_DOUBLE_EQ(x, 0.8413447460685429);
  EXPECT_THROW(Epilogue::named("swish"), ValueError);
}

/// v = a v + x with a = 1 and x = 1, and the gradients of the final state.
void check_scan(const Scan& scan, std::int64_t steps) {
  constexpr std::int64_t columns = 70;
  const std::vector<double> x(steps * columns, 1);
  const double a = 1;
  const ScanArguments arguments{.inputs = {view(x.data(), {steps, columns})}, .params = {view(&a, {})}};
  const Dims shape = scan.checkpoint_shape(arguments);
  std::vector<double> kept(shape[0] * columns);
  std::vector<double> final_state(columns);
  const std::array checkpoints = {view(kept.data(), shape)};
  scan.run(arguments, {.state = {view(final_state.data(), {columns})}}, checkpoints);
  EXPECT_EQ(final_state, std::vector<double>(columns, static_cast<double>(steps)));

  std::vector<double> x_gradient(x.size());
  double a_gradient = 0;
  scan.backward(arguments, checkpoints, {.state = {view(x.data(), {columns})}},
                {.inputs = {view(x_gradient.data(), {steps, columns})}, .params = {view(&a_gradient, {})}});
  EXPECT_EQ(x_gradient, x);
  EXPECT_EQ(a_gradient, columns * steps * (steps - 1) / 2);
}

TEST(Scan, ManyThreadsRunBothPassesAtOnce) {
  const Scan scan("v = a * v + x;", {.inputs = {"x"}, .params = {"a"}, .state = {"v"}});
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 16; ++thread) threads.emplace_back(check_scan, scan, 1 + 2 * thread);
}

TEST(Scan, BackwardNeedsItsCheckpoints) {
  const Scan scan("v *= x;", {.inputs = {"x"}, .state = {"v"}});
  const std::vector<float> x(20, 1);
  EXPECT_THROW(scan.backward({.inputs = {view(x.data(), {20})}}, {}, {}, {}), ValueError);
}

TEST(Reductions, WorkOnRowsOfAnyLength) {
  const Elementwise kernel("y = x - mean(x); range = amax(x) - amin(x);", {"x"}, {"y", "range"});
  for (const int length : {1, 3, 16, 17, 100, 2049}) {
    const std::vector<float> x = ramp<float>(3 * length, -5, 1);
    std::vector<float> y(x.size());
    std::array<float, 3> range{};
    kernel.run(std::array<Argument, 1>{view(x.data(), {3, length})},
               std::array{view(y.data(), {3, length}), view(range.data(), {3, 1})});
    for (int index = 0; index < 3 * length; ++index) {
      ASSERT_EQ(y[index], index % length - (length - 1) / 2.0) << length;
      ASSERT_EQ(range[index / length], length - 1) << length;
    }
  }
  EXPECT_THROW(Elementwise("y = sum(x);", {"x"}, {"y"}).bind(), ValueError);
}

TEST(Reductions, EachResultHasAShapeOfItsOwn) {
  const std::vector<float> x = ramp<float>(24, 0, 1);
  std::array<float, 24> result{};
  const Elementwise kernel("y = x / sum(x); total = sum(x);", {"x"}, {"y", "total"});
  const std::array<Argument, 1> inputs = {view(x.data(), {4, 3})};
  EXPECT_EQ(kernel.output_shape(inputs, 0), (Dims{4, 3}));
  EXPECT_EQ(kernel.output_shape(inputs, 1), (Dims{4, 1}));
  EXPECT_THROW(kernel.output_shape(inputs, 2), ValueError);
  EXPECT_THROW(kernel.run(inputs, std::array{view(result.data(), {4, 3}), view(&result[12], {4, 3})}),
               ValueError);
  EXPECT_THROW(kernel.run(inputs, std::array{view(result.data(), {4, 1}), view(&result[12], {4, 1})}),
               ValueError);

  const Scan scan("h += x; total += sum(h);",
                  {.inputs = {"x"}, .state = {"h", "total"}, .outputs = {"total"}, .axis = 1});
  const ScanArguments arguments{.inputs = {view(x.data(), {2, 4, 3})}};
  EXPECT_EQ(scan.output_shape(arguments, 0), (Dims{2, 4, 1}));
  EXPECT_EQ(scan.state_shape(arguments, 0), (Dims{2, 3}));
  EXPECT_EQ(scan.state_shape(arguments, 1), (Dims{2, 1}));
  EXPECT_THROW(scan.output_shape(arguments, 1), ValueError);
  EXPECT_THROW(scan.state_shape(arguments, 2), ValueError);
  EXPECT_THROW(scan.run(arguments, {.outputs = {view(result.data(), {2, 4, 3})}}), ValueError);
  EXPECT_THROW(scan.backward(arguments, {}, {.outputs = {arguments.inputs[0]}},
                             {.inputs = {view(result.data(), {2, 4, 3})}}),
               ValueError);
}

TEST(Reductions, ASeedIsNoWiderThanItsValue) {
  const Elementwise kernel("y = sum(x) + a;", {"x", "a"}, {"y"});
  const std::vector<float> x = ramp<float>(6, 1, 1);
  const TensorView wide = view(x.data(), {2, 3});
  const TensorView narrow = view(x.data(), {2, 1});
  std::array<float, 6> result{};
  const Elementwise backward = kernel.backward({true, false}, {true});
  const std::array gradient = {view(result.data(), {2, 3})};
  backward.run(std::array<Argument, 3>{wide, narrow, narrow}, gradient);
  EXPECT_EQ(result, (std::array<float, 6>{1, 1, 1, 2, 2, 2}));
  EXPECT_THROW(backward.run(std::array<Argument, 3>{wide, narrow, wide}, gradient), ValueError);
  EXPECT_THROW(kernel.tangent({false, true})
                   .run(std::array<Argument, 3>{wide, narrow, wide}, std::array{view(result.data(), {2, 1})}),
               ValueError);
}

}  // namespace
}  // namespace tolva
