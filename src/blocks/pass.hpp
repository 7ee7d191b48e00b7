// The contract between a product of blocks and the back ends. A pass is one parallel region or one launch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "blocks/pairing.hpp"
#include "einsum/step.hpp"
#include "tolva/operation.hpp"

namespace tolva::detail::blocks {

using einsum::Mode;

/// The blocks of the factors that meet. Offsets count elements, and modes come outermost first.
struct Pair {
  std::int64_t a = 0;
  std::int64_t b = 0;
  /// Those of its target, with the strides of the factors.
  std::vector<Mode> free;
  std::vector<Mode> summed;
};

/// A block that is written with the sum of its pairs' products, or with zeros if it has none.
struct Target {
  std::int64_t offset = 0;
  /// It lies among the partial sums and not in the result.
  bool is_partial = false;
  std::vector<Mode> free;
  std::vector<Pair> pairs;

  std::int64_t elements() const;
  std::int64_t terms() const;
  double multiply_adds() const { return static_cast<double>(elements()) * static_cast<double>(terms()); }
};

struct Pass {
  DType dtype = DType::float32;
  int inputs = 2;
  bool conj_a = false;
  bool conj_b = false;
  /// Its one input is the partial sums.
  bool adds_partials = false;
  std::vector<Target> targets;
};

struct PassArguments {
  const void* a = nullptr;
  const void* b = nullptr;
  void* result = nullptr;
  void* partials = nullptr;
  void* workspace = nullptr;
  void* stream = nullptr;
};

struct PassPlan {
  std::size_t workspace_bytes = 0;
  std::function<void(const PassArguments&)> run;
};

std::int64_t volume(const std::vector<Mode>& modes);

/// The product of the `operands`, which are the sides of the pairing but the one numbered `result`.
Pass product_pass(const Pairing& pairing, std::size_t result, Views operands, const TensorView& out);

PassPlan plan_cpu_pass(const Pass& pass, int threads);
PassPlan plan_gpu_pass(const Pass& pass, int device);

}  // namespace tolva::detail::blocks
