// What each device provides.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kernel/epilogue.hpp"
#include "sparse/params.cuh"
#include "sparse/scratch.hpp"
#include "sparse/storage.hpp"

namespace tolva::detail::sparse {

/// What a device learns from one look at a sound pattern. Each back end adds its own tables.
struct Inspection {
  std::int64_t longest_row = 0;

  virtual ~Inspection() = default;
};

/// A pattern as kernels read it.
struct Index {
  Pattern pattern{};
  DType type = DType::int32;
  /// Null if the pattern is unchecked, or was built for this call alone.
  const Inspection* inspection = nullptr;
  /// For a transpose, where each entry's values are.
  const void* order = nullptr;
};

/// The first position in each array that breaks the rules.
struct Faults {
  std::optional<std::int64_t> indptr;
  std::optional<std::int64_t> indices;
};

struct Product {
  ProductParams params{};
  Index index;
  /// Of the values, `x`, the bias and `out`.
  DType dtype = DType::float32;
  const kernel::EpilogueProgram* epilogue = nullptr;
  /// Each is `dtype` or its accumulator.
  std::array<DType, max_fused_tensors> tensor_types{};

  std::int64_t rows() const { return params.a.rows * params.a.block_rows; }
  std::int64_t depth() const { return params.a.columns * params.a.block_columns; }
  bool has_blocks() const { return params.a.block_rows * params.a.block_columns > 1; }
};

/// A strided copy that may change the type.
struct Copy {
  struct Mode {
    std::int64_t extent;
    std::int64_t source_stride;
    std::int64_t target_stride;
  };

  const void* source;
  void* target;
  DType from;
  DType to;
  bool conj;
  /// At least two, none empty. The target moves fastest along the first, and the source along one of the two.
  std::vector<Mode> modes;
};

/// The functions that are given a Scratch obey its live(); the others always do their work.
class Backend {
 public:
  virtual ~Backend() = default;

  /// These two wait for the device.
  virtual Faults check(const Index& index, Device device, const Context& context) const = 0;
  virtual std::unique_ptr<Inspection> inspect(const Index& index, Storage& storage, Device device,
                                              const Context& context) const = 0;

  virtual void copy(const Copy& copy, Scratch& scratch) const = 0;
  virtual void gather(const GatherParams& params, DType dtype, DType index, Scratch& scratch) const = 0;
  virtual void transpose(const Index& index, const TransposedArrays& out, Scratch& scratch) const = 0;
  virtual void multiply(const Product& product, Scratch& scratch) const = 0;
  virtual std::string describe(const Product& product, const Scratch& scratch) const = 0;
  /// `dtype` is not a half type.
  virtual void scatter(const ScatterParams& params, DType dtype, DType index, Scratch& scratch) const = 0;
  virtual void sample(const SampleParams& params, DType dtype, DType index, Scratch& scratch) const = 0;
  /// The type that sample() takes for operands of `dtype`.
  virtual DType sample_type(DType dtype) const = 0;
};

const Backend& cpu_backend();
const Backend& cuda_backend();

inline const Backend& backend(Device device) { return device.is_cuda() ? cuda_backend() : cpu_backend(); }

}  // namespace tolva::detail::sparse
