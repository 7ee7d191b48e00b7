#include <algorithm>

#include "linalg/cpu/solver.hpp"
#include "linalg/solver/formulas.cuh"

namespace tolva::detail::linalg {
namespace {

template <class T>
void write_all(const Entries entries, Index begin, Index end) {
  // Tiles, since many formulas read an operand both ways.
  constexpr int tile = 16;
  visit_formula<T>(entries.formula, [&]<class F>() {
    for (Index matrix = begin; matrix < end; ++matrix) {
      const F formula{{entries, matrix}};
      for (int i = 0; i < entries.rows; i += tile) {
        for (int j = 0; j < entries.columns; j += tile) {
          write_entries(formula, i, std::min(i + tile, entries.rows), j, std::min(j + tile, entries.columns));
        }
      }
    }
  });
}

}  // namespace

template <>
void cpu_entries<cpu::compiled_isa>(const Entries& entries, DType type, Index begin, Index end) {
  const auto single = is_complex(type) ? write_all<Pair<float>> : write_all<float>;
  const auto wide = is_complex(type) ? write_all<Pair<double>> : write_all<double>;
  (real_type(type) == DType::float32 ? single : wide)(entries, begin, end);
}

}  // namespace tolva::detail::linalg
