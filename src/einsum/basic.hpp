// The contractions that other families are built from. All take any strides, `conj`, and overlap.
#pragma once

#include "tolva/einsum.hpp"

namespace tolva::detail::einsum {

/// target = alpha * source + beta * target. The source broadcasts, and is cast by the same_kind rule.
void copy(const TensorView& source, const TensorView& target, const Context& context, Scalar alpha = 1,
          Scalar beta = 0);

/// out = alpha * a @ b + beta * out over the last two modes. The modes before them broadcast.
void matmul(const TensorView& a, const TensorView& b, const TensorView& out, const Context& context,
            Scalar alpha = 1, Scalar beta = 0);

/// The view with its last two modes exchanged and its values conjugated.
TensorView adjoint(TensorView matrices);

}  // namespace tolva::detail::einsum
