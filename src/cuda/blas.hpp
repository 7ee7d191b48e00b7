// Plain matrix products through cuBLAS, which is loaded on first need.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/device.hpp"
#include "tolva/dtype.hpp"

namespace tolva::detail::cuda {

/// c = alpha * op(a) * op(b) + beta * c for a batch of column-major matrices, with op(a) m x k and op(b) k x
/// n. Half types are summed in float32 throughout. Extents and leading dimensions are below 2^31.
struct Gemm {
  enum class Op : std::uint8_t { none, transpose, conjugate_transpose };
  struct Operand {
    Op op = Op::none;
    std::int64_t leading = 0;
    std::int64_t batch_stride = 0;
  };

  std::int64_t m = 0;
  std::int64_t n = 0;
  std::int64_t k = 0;
  std::int64_t batch = 1;
  Operand a;
  Operand b;
  Operand c;
  DType input = DType::float32;
  DType output = DType::float32;  ///< `input`, or float32 for a half type.
  bool tf32 = false;
};

/// Whether cuBLAS can be loaded. TOLVA_CUBLAS=0 turns it off.
bool blas_available();

/// `workspace` is aligned to 256 bytes and may be empty; cuBLAS takes no other memory.
void run_gemm(const Gemm& gemm, Scalar alpha, const void* a, const void* b, Scalar beta, void* c,
              void* workspace, std::size_t workspace_bytes, Stream stream);

}  // namespace tolva::detail::cuda
