// Arrays in random layouts, and einsum by its definition.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <complex>
#include <map>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "core/layout.hpp"
#include "core/numeric.hpp"
#include "tolva/einsum.hpp"
#include "tolva/error.hpp"

namespace tolva::testing {

using Value = std::complex<double>;
using Values = std::vector<Value>;

class Random {
 public:
  explicit Random(unsigned seed) : engine_(seed) {}
  int below(std::size_t count) { return static_cast<int>(engine_() % count); }
  bool one_in(int count) { return below(count) == 0; }
  template <class Range>
  void shuffle(Range& range) {
    std::shuffle(range.begin(), range.end(), engine_);
  }

 private:
  std::mt19937 engine_;
};

inline bool advance(Dims& index, const Dims& shape) {
  for (std::size_t mode = index.size(); mode-- > 0;) {
    if (++index[mode] < shape[mode]) return true;
    index[mode] = 0;
  }
  return false;
}

inline std::int64_t dot(const Dims& a, const Dims& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), std::int64_t{0});
}

inline Value load(const TensorView& view, const Dims& index) {
  const Value value = detail::visit_dtype(view.dtype, [&]<class T>() {
    return detail::convert<Value>(static_cast<const T*>(view.data)[dot(index, view.strides)]);
  });
  return view.conj ? std::conj(value) : value;
}

/// The elements in row-major order.
inline Values values_of(const TensorView& view) {
  Values values;
  if (detail::is_empty(view)) return values;
  Dims index(view.shape.size());
  do {
    values.push_back(load(view, index));
  } while (advance(index, view.shape));
  return values;
}

/// Holds small integers, so that every order of summation gives the same bits.
struct Array {
  enum class Layout : std::uint8_t { row_major, scattered, broadcast };

  Array(const Dims& shape, DType type, Random& random, Layout layout = Layout::row_major)
      : view{nullptr, type, {}, shape, Dims(shape.size())} {
    std::vector<int> modes(shape.size());
    std::iota(modes.rbegin(), modes.rend(), 0);
    const bool scattered = layout != Layout::row_major;
    if (scattered) random.shuffle(modes);
    std::int64_t size = 1;
    std::int64_t origin = 0;
    for (const int mode : modes) {
      if (layout == Layout::broadcast && random.one_in(4)) continue;
      if (scattered && random.one_in(5)) ++size;
      const bool reversed = scattered && random.one_in(5) && shape[mode] > 0;
      view.strides[mode] = reversed ? -size : size;
      if (reversed) origin += (shape[mode] - 1) * size;
      size *= std::max<std::int64_t>(shape[mode], 1);
    }
    memory.resize(detail::ceil_div<std::size_t>(size * item_size(type), sizeof(Value)));
    const int lowest = type >= DType::uint8 && type <= DType::uint64 ? 0 : -1;
    detail::visit_dtype(type, [&]<class T>() {
      T* const elements = reinterpret_cast<T*>(memory.data());
      for (std::int64_t place = 0; place < size; ++place) {
        elements[place] =
            detail::convert<T>(Value(lowest + random.below(3), is_complex(type) * random.below(2)));
      }
      view.data = elements + origin;
    });
  }
  Array(Array&&) = default;

  Values memory;
  TensorView view;
};

/// A contraction whose labels are single letters, with an explicit output.
struct Contraction {
  std::vector<std::string> terms;
  std::string output;
  std::map<char, std::int64_t> extents;

  std::string text() const {
    std::string text;
    for (const std::string& term : terms) text += term + ",";
    text.pop_back();
    return text + "->" + output;
  }

  Dims shape(const std::string& term) const {
    Dims shape;
    for (const char label : term) shape.push_back(extents.at(label));
    return shape;
  }

  /// One loop over all labels.
  Values evaluate(const std::vector<TensorView>& operands) const {
    const Dims result_shape = shape(output);
    Values result(detail::element_count("test", result_shape));
    std::string labels;
    for (const auto& [label, extent] : extents) labels += label;
    const Dims loops = shape(labels);
    if (std::ranges::count(loops, 0) > 0) return result;
    const Dims strides = contiguous_strides(result_shape);
    Dims index(loops.size());
    Dims picked;
    const auto pick = [&](const std::string& term, const Dims& own_shape) -> const Dims& {
      picked.clear();
      for (const char label : term)
        picked.push_back(own_shape[picked.size()] == 1 ? 0 : index[labels.find(label)]);
      return picked;
    };
    do {
      Value product = 1;
      for (std::size_t operand = 0; operand < terms.size(); ++operand) {
        product *= load(operands[operand], pick(terms[operand], operands[operand].shape));
      }
      result[dot(pick(output, result_shape), strides)] += product;
    } while (advance(index, loops));
    return result;
  }
};

/// Operands for a contraction.
struct Operands {
  Operands(const Contraction& contraction, DType type, Random& random,
           Array::Layout layout = Array::Layout::row_major) {
    for (const std::string& term : contraction.terms) {
      views.push_back(arrays.emplace_back(contraction.shape(term), type, random, layout).view);
    }
  }

  std::vector<Array> arrays;
  std::vector<TensorView> views;
};

/// Views without data, for planning.
inline std::vector<TensorView> shapes_of(const Contraction& contraction, DType type = DType::float32,
                                         Device device = {}) {
  std::vector<TensorView> views;
  for (const std::string& term : contraction.terms) {
    const Dims shape = contraction.shape(term);
    views.push_back({nullptr, type, device, shape, contiguous_strides(shape)});
  }
  return views;
}

/// The message of the error of type E that `call` throws.
template <class E, class Call>
std::string refusal(Call call) {
  try {
    call();
  } catch (const E& error) {
    return error.what();
  }
  return "nothing was refused";
}

}  // namespace tolva::testing
