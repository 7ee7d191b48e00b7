// Every product of a sparse matrix and a dense tensor, brought into the one form that kernels know.
#pragma once

#include <string>
#include <string_view>

#include "core/function_ref.hpp"
#include "sparse/structure.hpp"

namespace tolva::detail::sparse {

/// Checks that `x` has `extent` along `mode` and returns that mode's position. A negative mode counts from
/// the end, and stops at the first.
int summed_mode(std::string_view operation, const TensorView& x, int mode, std::int64_t extent);

/// `a` applied to one mode of `x`. `out` has the shape of `x` but for that mode, and the bias and the
/// epilogue's tensors broadcast against it.
class TOLVA_API ProductCall {
 public:
  /// Checks the call, and borrows its arguments. `mode` is as for summed_mode().
  ProductCall(std::string_view operation, const Matrix& a, const TensorView& x, int mode,
              const TensorView& out, const Options& options, const Context& context);

  void run() const;
  std::size_t workspace_bytes() const;
  std::string describe() const;

 private:
  using Visitor = FunctionRef<void(const Product&, Scratch&)>;

  void walk(Scratch& scratch, Visitor visit) const;
  void multiply(Scratch& scratch) const;
  bool out_overlaps_input() const;

  std::string_view operation_;
  const Matrix& a_;
  const TensorView& x_;
  int mode_;
  const TensorView& out_;
  const Options& options_;
  const Context& context_;
  DType dtype_;
};

}  // namespace tolva::detail::sparse
