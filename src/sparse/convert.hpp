// Copies that bring operands into the type and order that kernels read.
#pragma once

#include "sparse/scratch.hpp"
#include "tolva/tensor.hpp"

namespace tolva::detail::sparse {

/// `target` has the shape of `source` and does not overlap it.
void copy(const TensorView& source, const TensorView& target, Scratch& scratch);

void fill_with_zeros(const TensorView& target, Scratch& scratch);

/// A row-major temporary.
TensorView temporary(Dims shape, DType type, Scratch& scratch);

/// A temporary whose modes are ordered in memory as those of `model`, and repeat where they do.
TensorView temporary_like(const TensorView& model, DType type, Scratch& scratch);

inline bool is_stored_as(const TensorView& tensor, DType type) {
  return tensor.dtype == type && !(tensor.conj && is_complex(type));
}

/// `tensor` itself if it is stored as `type`, else a copy in the same order.
TensorView converted(const TensorView& tensor, DType type, Scratch& scratch);

/// The elements of `tensor` as a row-major array of `type`, copied if need be.
void* dense_data(const TensorView& tensor, DType type, Scratch& scratch);

/// The view with two modes exchanged. Negative modes count from the end.
TensorView swapped(TensorView tensor, int first, int second);

/// The view stretched to `shape` by NumPy's rule, or a ValueError that names `role`.
TensorView broadcast_to(std::string_view operation, std::string_view role, const TensorView& tensor,
                        const Dims& shape);

}  // namespace tolva::detail::sparse
