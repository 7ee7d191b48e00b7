// Weak definitions that let the library link until the other families define these.
#include "core/message.hpp"
#include "kernel/epilogue.hpp"
#include "tolva/sparse.hpp"

#define WEAK [[gnu::weak]]
#pragma GCC diagnostic ignored "-Wunused-parameter"

namespace tolva::sparse {
WEAK Shape Matrix::shape() const { return {}; }
WEAK std::int64_t Matrix::nnz() const { return 0; }
WEAK Arrays Matrix::arrays() const { return {}; }
WEAK Matrix Matrix::transposed() const { return *this; }
WEAK Matrix Matrix::with_data(const TensorView&) const { return *this; }
WEAK void contract(const Matrix&, const TensorView&, const TensorView&, const Options&, const Context&) {
  detail::fail<RuntimeError>("not built");
}
WEAK std::size_t workspace_bytes(const Matrix&, const TensorView&, const TensorView&, const Options&,
                                 const Context&) {
  return 0;
}
}  // namespace tolva::sparse
