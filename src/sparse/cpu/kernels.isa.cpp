// These loops are vectorised and unrolled by hand. More of either only slows the short rows and the build.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("O2", "no-tree-vectorize")
#endif

#include "sparse/cpu/kernels.hpp"

#include "sparse/cpu/panel_kernel.hpp"
#include "sparse/cpu/sample_kernel.hpp"
#include "sparse/cpu/vector_kernel.hpp"

namespace tolva::detail::sparse {
namespace {

template <class T>
Kernels kernels_for(DType index) {
  constexpr int panel_bytes = panel_vectors * cpu::vector_bytes;
  if (index == DType::int32) {
    return {panel_bytes, multiply_panel<T, std::int32_t>, multiply_vector<T, std::int32_t>,
            sample_rows<T, std::int32_t>};
  }
  return {panel_bytes, multiply_panel<T, std::int64_t>, multiply_vector<T, std::int64_t>,
          sample_rows<T, std::int64_t>};
}

}  // namespace

template <>
Kernels kernels<cpu::compiled_isa>(DType type, DType index) {
  if (type == DType::float32) return kernels_for<float>(index);
  if (type == DType::float64) return kernels_for<double>(index);
  if (type == DType::complex64) return kernels_for<std::complex<float>>(index);
  if (type == DType::complex128) return kernels_for<std::complex<double>>(index);
  return item_size(type) == 4 ? kernels_for<std::uint32_t>(index) : kernels_for<std::uint64_t>(index);
}

}  // namespace tolva::detail::sparse
