// A matrix is accepted exactly if its indices are sound, and then multiplies rightly. Unsound indices that
// were never inspected make no product touch memory that is not its own.
#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <numeric>

#include "tolva/error.hpp"
#include "tolva/sparse.hpp"

namespace {

using namespace tolva;

template <class Index>
void check(FuzzedDataProvider& input) {
  const auto pick = [&](int low, int high) -> std::int64_t {
    return input.ConsumeIntegralInRange(low, high);
  };
  // Mostly a sound value, so that the fuzzer gets past the checks.
  const auto damage = [&](std::int64_t sound) {
    const std::int64_t kind = pick(0, 63);
    return kind == 63 ? input.ConsumeIntegral<Index>()
                      : static_cast<Index>(kind == 62 ? sound + pick(-9, 9) : sound);
  };
  const std::int64_t height = pick(1, 3);
  const std::int64_t width = pick(1, 3);
  const std::int64_t rows = pick(0, 9);
  const std::int64_t columns = pick(1, 9);
  const std::int64_t n = pick(1, 20);
  std::vector<Index> indptr = {damage(0)};
  std::vector<Index> indices;
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t left = pick(0, 12); left > 0; --left) indices.push_back(damage(pick(0, columns - 1)));
    indptr.push_back(damage(std::ssize(indices)));
  }
  const std::int64_t entries = std::ssize(indices);
  const bool sound = indptr.front() == 0 && indptr.back() == entries && std::ranges::is_sorted(indptr) &&
                     std::ranges::all_of(indices, [&](Index index) { return index >= 0 && index < columns; });

  const std::vector<float> data(entries * height * width, 1);
  std::vector<float> x(columns * width * n);
  std::iota(x.begin(), x.end(), 0.0F);
  std::vector<float> expected(rows * height * n);
  for (std::int64_t at = 0; sound && at < std::ssize(expected); ++at) {
    const std::int64_t row = at / n / height;
    for (std::int64_t k = indptr[row] * width; k < indptr[row + 1] * width; ++k) {
      expected[at] += x[(indices[k / width] * width + k % width) * n + at % n];
    }
  }

  const sparse::Arrays arrays{
      view(data.data(), height * width == 1 ? Dims{entries} : Dims{entries, height, width}),
      view(indices.data(), {entries}), view(indptr.data(), {rows + 1})};
  const sparse::Shape shape{rows * height, columns * width};
  for (const bool inspect : {true, false}) {
    std::vector<float> out(expected.size(), std::numeric_limits<float>::quiet_NaN());
    std::vector<float> back(x.size());
    try {
      const auto a = inspect ? sparse::Matrix(arrays, shape) : sparse::Matrix::uninspected(arrays, shape);
      if (inspect && !sound) std::abort();
      sparse::matmul(a, view(x.data(), {shape.columns, n}), view(out.data(), {shape.rows, n}));
      sparse::matmul(a.transposed(), view(out.data(), {shape.rows, n}),
                     view(back.data(), {shape.columns, n}));
      if (sound && out != expected) std::abort();
    } catch (const ValueError&) {
      if (sound) std::abort();
    }
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  FuzzedDataProvider input(bytes, size);
  input.ConsumeBool() ? check<std::int32_t>(input) : check<std::int64_t>(input);
  return 0;
}
