// cuSOLVER's fast routines find each value only to within rounding of the largest, even in a block-diagonal
// matrix. So matrices whose rows differ much in size are found beforehand, and solved another way.

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>
#include <vector>

#include "linalg/backends.hpp"
#include "linalg/decompose.hpp"
#include "linalg/gpu/cusolver.hpp"

namespace tolva::detail::linalg {
namespace {

std::size_t matrix_bytes(const Stack& stack) {
  return stack.shape[1] * stack.shape[2] * item_size(stack.dtype);
}

/// For each matrix, the largest entry over that of the smallest row or column that is not zero.
template <class R>
std::vector<double> find_spreads(Call& call, const DenseProblem& dense) {
  const std::int64_t n = dense.columns;
  // As in tolva's own solver, the lower rows of a tall matrix do not count.
  const Stack sizes = call.temporary(2, n, call.real());
  for (const bool by_rows : {false, true}) {
    call.write({.formula = Formula::line_sizes,
                .first = strided(transposed(dense.a)),
                .reading = dense.hermitian ? Reading::lower : Reading::general,
                .length = by_rows ? dense.columns : dense.rows,
                .by_rows = by_rows},
               std::nullopt, rows_of(sizes, by_rows ? 1 : 0, 1));
  }
  std::vector<R> found(call.batch() * 2 * n);
  gpu::copy_bytes(found.data(), sizes.data, found.size() * sizeof(R), call.stream());
  gpu::synchronize(call.stream());

  std::vector<double> spreads;
  for (auto lines = found.begin(); lines != found.end(); lines += 2 * n) {
    double most = 0;
    double least = std::numeric_limits<double>::infinity();
    for (std::int64_t i = 0; i < 2 * n; ++i) {
      // A row of a Hermitian matrix is stored partly as a column.
      const double size = dense.hermitian ? std::max(lines[i % n], lines[n + i % n]) : lines[i];
      most = std::max(most, size);
      if (size > 0) least = std::min(least, size);
    }
    spreads.push_back(most / least);
  }
  return spreads;
}

/// In single precision, cuSOLVER's `eigh` has up to ten times LAPACK's error where many values are small.
/// Above this size that is left as it is, like torch does, since double precision is very slow on most GPUs.
constexpr int largest_solved_twice = 512;

/// The matrices among `solved` of whose values an eighth or more have lost three digits to the largest.
std::vector<std::int64_t> with_many_small_values(Call& call, const DenseProblem& dense,
                                                 std::vector<std::int64_t> solved) {
  const std::int64_t n = dense.columns;
  std::vector<float> values(call.batch() * n);
  gpu::copy_bytes(values.data(), dense.values.data, values.size() * sizeof(float), call.stream());
  gpu::synchronize(call.stream());
  std::erase_if(solved, [&](std::int64_t matrix) {
    const auto own = std::span(values).subspan(matrix * n, n);
    const float small = 0x1p-10F * std::max(-own.front(), own.back());
    return std::ranges::count_if(own, [&](float value) { return std::abs(value) < small; }) < n / 8;
  });
  return solved;
}

/// Some matrices of a batch, copied to lie together while the rest are solved.
class Selection {
 public:
  /// `inputs` are the matrices of `dense`, or a copy of them.
  Selection(Call& call, const DenseProblem& dense, const Stack& inputs, std::vector<std::int64_t> members)
      : call_(call), whole_(dense), members_(std::move(members)), part_(new_part()) {
    for (std::int64_t k = 0; k < count(); ++k) {
      gpu::copy_bytes(at(part_.a, k), at(inputs, members_[k]), matrix_bytes(inputs), call.stream());
    }
  }

  void solve_widened() const {
    if (members_.empty()) return;
    DenseProblem wide = part_;
    for (const auto array : arrays()) {
      const Stack& stack = part_.*array;
      if (array != &DenseProblem::status) wide.*array = like(stack, promote(stack.dtype, DType::float64));
    }
    call_.copy(part_.a, wide.a);
    if (wide.hermitian) {
      eigh_by_cusolver(call_, wide);
    } else {
      svd_by_cusolver(call_, wide, std::vector(count(), SvdMethod::polar));
    }
    for (const auto array : results()) {
      if (array != &DenseProblem::status) call_.copy(wide.*array, part_.*array);
    }
    put_back();
  }

  void solve_on_host() const {
    if (members_.empty()) return;
    Stack leader = part_.a;
    leader.device = Device{};
    Call host(call_.operation(), leader, Context{});
    const std::int64_t n = part_.columns;
    const Stack input = host.temporary(n, part_.rows);
    const Stack& left = part_.hermitian ? part_.a : part_.left;
    Factors factors{.values = host.temporary(1, n, host.real()), .info = host.temporary(1, 1, DType::int32)};
    if (part_.vectors) factors.left = transposed(host.temporary(left.shape[1], left.shape[2]));
    if (part_.vectors && !part_.hermitian) factors.right = host.temporary(n, n);

    transfer(part_.a, input);
    decompose(host, transposed(input), factors,
              default_settings(part_.hermitian ? Reading::lower : Reading::general));
    if (factors.left) transfer(*factors.left, left);
    if (factors.right) {
      const Stack v = host.temporary(n, n);
      host.copy(adjoint(*factors.right), transposed(v));
      transfer(v, part_.right);
    }
    transfer(factors.values, part_.values);
    transfer(*factors.info, part_.status);
    put_back();
  }

 private:
  using Arrays = std::vector<Stack DenseProblem::*>;

  std::int64_t count() const { return std::ssize(members_); }

  /// What the solver needs room for, and what it fills in.
  Arrays arrays() const {
    Arrays all{&DenseProblem::a, &DenseProblem::values, &DenseProblem::status};
    if (!whole_.hermitian) all.insert(all.end(), {&DenseProblem::left, &DenseProblem::right});
    return all;
  }
  Arrays results() const {
    Arrays all{&DenseProblem::values, &DenseProblem::status};
    if (whole_.vectors) all.push_back(whole_.hermitian ? &DenseProblem::a : &DenseProblem::left);
    if (whole_.vectors && !whole_.hermitian) all.push_back(&DenseProblem::right);
    return all;
  }

  DenseProblem new_part() const {
    DenseProblem part = whole_;
    if (members_.empty()) return part;
    for (const auto array : arrays()) part.*array = like(whole_.*array, (whole_.*array).dtype);
    return part;
  }

  Stack like(Stack stack, DType type) const {
    stack.dtype = type;
    stack.shape[0] = count();
    stack.data = call_.allocate(count() * matrix_bytes(stack));
    return stack;
  }

  void transfer(const Stack& source, const Stack& target) const {
    gpu::copy_bytes(target.data, source.data, count() * matrix_bytes(source), call_.stream());
    gpu::synchronize(call_.stream());
  }

  void put_back() const {
    for (const auto array : results()) {
      for (std::int64_t k = 0; k < count(); ++k) {
        gpu::copy_bytes(at(whole_.*array, members_[k]), at(part_.*array, k), matrix_bytes(part_.*array),
                        call_.stream());
      }
    }
  }

  Call& call_;
  const DenseProblem& whole_;
  std::vector<std::int64_t> members_;
  DenseProblem part_;
};

void solve_even_eigh(Call& call, const DenseProblem& dense, const std::vector<std::int64_t>& even) {
  if (call.real() != DType::float32 || dense.columns > largest_solved_twice)
    return eigh_by_cusolver(call, dense);
  const Stack inputs = call.temporary(dense.columns, dense.columns);
  gpu::copy_bytes(inputs.data, dense.a.data, call.batch() * matrix_bytes(inputs), call.stream());
  eigh_by_cusolver(call, dense);
  Selection(call, dense, inputs, with_many_small_values(call, dense, even)).solve_widened();
}

}  // namespace

void solve_by_cusolver(Call& call, const DenseProblem& dense) {
  const bool single = call.real() == DType::float32;
  const std::vector<double> spreads =
      single ? find_spreads<float>(call, dense) : find_spreads<double>(call, dense);
  std::vector<SvdMethod> methods(spreads.size(), SvdMethod::none);
  std::vector<std::int64_t> even;
  std::vector<std::int64_t> mild;
  std::vector<std::int64_t> severe;
  for (std::int64_t matrix = 0; matrix < call.batch(); ++matrix) {
    const bool is_mild = spreads[matrix] <= most_spread_in_double;
    if (!(spreads[matrix] > most_spread(call.type()))) {
      methods[matrix] = SvdMethod::polar;
      even.push_back(matrix);
    } else if (is_mild && single) {
      mild.push_back(matrix);
    } else if (is_mild && !dense.hermitian) {
      methods[matrix] = SvdMethod::qr;
    } else {
      severe.push_back(matrix);
    }
  }

  const Selection widened(call, dense, dense.a, mild);
  const Selection on_host(call, dense, dense.a, severe);
  if (!dense.hermitian) {
    svd_by_cusolver(call, dense, methods);
  } else if (!even.empty()) {
    solve_even_eigh(call, dense, even);
  }
  widened.solve_widened();
  on_host.solve_on_host();
}

}  // namespace tolva::detail::linalg
