// The part of a matrix that does not depend on its values.
#pragma once

#include <atomic>
#include <memory>
#include <string_view>

#include "sparse/backend.hpp"
#include "tolva/sparse.hpp"

namespace tolva::detail::sparse {

using tolva::sparse::Arrays;
using tolva::sparse::Matrix;
using tolva::sparse::Options;
using tolva::sparse::Shape;

class Structure {
 public:
  /// Borrows the indices, whose shapes and types have been checked.
  Structure(const Arrays& arrays, Shape shape, Shape block);
  ~Structure();
  Structure(const Structure&) = delete;
  Structure& operator=(const Structure&) = delete;

  /// Replaces the borrowed indices by a copy, checks that and inspects it.
  void adopt(const Context& context);

  Shape shape() const { return shape_; }
  Shape block() const { return block_; }
  const TensorView& indices() const { return indices_; }
  const TensorView& indptr() const { return indptr_; }
  std::size_t inspection_bytes() const;

  /// To be called once before index(). Checks uninspected indices on a CPU, and builds the index of an
  /// inspected transpose.
  void prepare(std::string_view operation, bool transposed, const Context& context) const;

  /// What is not kept is made in `scratch`.
  Index index(bool transposed, Scratch& scratch) const;

 private:
  struct Kept {
    explicit Kept(Device device) : storage(device) {}

    Storage storage;
    Index index;
    std::unique_ptr<Inspection> inspection;
  };

  Device device() const { return indices_.device; }
  Index borrowed_index(Scratch& scratch) const;
  void check(std::string_view operation, const Index& index, const Context& context) const;
  void inspect(Kept& kept, const Context& context) const;

  Shape shape_;
  Shape block_;
  TensorView indices_;
  TensorView indptr_;
  Storage copies_;
  std::unique_ptr<Kept> forward_;
  mutable std::atomic<const Kept*> transposed_ = nullptr;
};

/// The values of `a` as a dense array of `type` in the order of `index`.
const void* values_in_order(const Matrix& a, const Index& index, DType type, Scratch& scratch);

}  // namespace tolva::detail::sparse
