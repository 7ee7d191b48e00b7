#include "kernel/cpu/routines.hpp"

#include <algorithm>
#include <cstring>
#include <limits>

#include "cpu/stream.hpp"
#include "kernel/cpu/math.hpp"

namespace tolva::detail::kernel {
namespace {

using cpu::lanes;
using cpu::Vec;

constexpr int block_vectors = block_bytes / cpu::vector_bytes;

struct Operands {
  std::byte* out;
  std::array<const std::byte*, 3> in;
  unsigned uniform;
  int blocks;
  bool streams;
};

/// `unroll` is for operations that are so cheap that the loop would show, or so common that they pay to
/// overlap.
template <class T, int unroll, bool then_gelu = false, class Function>
TOLVA_INLINE void map(const Operands& operands, Function function) {
  auto* out = reinterpret_cast<T*>(operands.out);
  std::array<const T*, 3> in{};
  std::array<int, 3> advance{};
  bool streams = operands.streams;
  for (int index = 0; index < 3; ++index) {
    in[index] = reinterpret_cast<const T*>(operands.in[index]);
    advance[index] = (operands.uniform >> index & 1U) != 0 ? 0 : unroll * lanes<T>;
  }
  for (int left = operands.blocks * (block_vectors / unroll); left > 0; --left) {
    Vec<T> results[unroll];
#pragma GCC unroll 4
    for (int vector = 0; vector < unroll; ++vector) {
      const int at = vector * lanes<T>;
      results[vector] = function(cpu::load(in[0] + at), cpu::load(in[1] + at), cpu::load(in[2] + at));
    }
    if constexpr (then_gelu) cpu::Math<T>::gelu_in_place(results);
    asm("" : "+r"(streams));  // The compiler would otherwise build each loop twice.
    if (streams) {
#pragma GCC unroll 4
      for (int vector = 0; vector < unroll; ++vector) cpu::stream(out + vector * lanes<T>, results[vector]);
    } else {
#pragma GCC unroll 4
      for (int vector = 0; vector < unroll; ++vector) cpu::store(out + vector * lanes<T>, results[vector]);
    }
    out += unroll * lanes<T>;
    for (int index = 0; index < 3; ++index) in[index] += advance[index];
  }
}

/// Keeps the compiler from fusing a product with the sum after it.
template <class V>
TOLVA_INLINE V rounded(V product) {
#if defined(__aarch64__)
  asm("" : "+w"(product));
#else
  asm("" : "+v"(product));
#endif
  return product;
}

#define TOLVA_OPERATION(name, unroll, expression)                             \
  case Opcode::name:                                                          \
    return map<T, unroll>(operands,                                           \
                          [](V a, [[maybe_unused]] V b, [[maybe_unused]] V c) \
                              __attribute__((always_inline)) -> V { return expression; })

template <class T>
[[gnu::noinline]] void call_function(Opcode op, const Operands& operands) {
  using V = Vec<T>;
  using Math = cpu::Math<T>;
  constexpr int erf_unroll = sizeof(T) == 4 && cpu::compiled_isa == cpu::Isa::avx512 ? 4 : 2;
  switch (op) {
    TOLVA_OPERATION(floor, 1, Math::floor(a));
    TOLVA_OPERATION(ceil, 1, -Math::floor(-a));
    TOLVA_OPERATION(round, 1, Math::round(a));
    TOLVA_OPERATION(sqrt, 1, cpu::square_root(a));
    TOLVA_OPERATION(rsqrt, 1, 1 / cpu::square_root(a));
    TOLVA_OPERATION(exp, 4, Math::exp(a));
    TOLVA_OPERATION(exp2, 1, Math::exp2(a));
    TOLVA_OPERATION(sinh, 1, Math::sinh(a));
    TOLVA_OPERATION(cosh, 1, Math::cosh(a));
    TOLVA_OPERATION(expm1, 1, Math::expm1(a));
    TOLVA_OPERATION(log, 1, Math::log(a));
    TOLVA_OPERATION(log2, 1, Math::log2(a));
    TOLVA_OPERATION(log1p, 1, Math::log1p(a));
    TOLVA_OPERATION(sin, 1, Math::sin(a));
    TOLVA_OPERATION(cos, 1, Math::cos(a));
    TOLVA_OPERATION(tan, 1, Math::tan(a));
    TOLVA_OPERATION(atan, 1, Math::atan(a));
    TOLVA_OPERATION(atan2, 1, Math::atan2(a, b));
    TOLVA_OPERATION(tanh, 2, Math::tanh_of_tail(Math::tanh_tail(a), a));
    TOLVA_OPERATION(erf, erf_unroll, Math::erf(a));
    TOLVA_OPERATION(sigmoid, 4, Math::sigmoid_of_tail(Math::sigmoid_tail(a), a));
    TOLVA_OPERATION(tanh_slope, 2, Math::tanh_slope_of_tail(Math::tanh_tail(a)));
    TOLVA_OPERATION(sigmoid_slope, 4, Math::sigmoid_slope_of_tail(Math::sigmoid_tail(a)));
    TOLVA_OPERATION(atan_slope, 4, 1 / (a * a + 1));
    TOLVA_OPERATION(tanh_tail, 2, Math::tanh_tail(a));
    TOLVA_OPERATION(sigmoid_tail, 4, Math::sigmoid_tail(a));
    TOLVA_OPERATION(tanh_of_tail, 4, Math::tanh_of_tail(a, b));
    TOLVA_OPERATION(sigmoid_of_tail, 4, Math::sigmoid_of_tail(a, b));
    TOLVA_OPERATION(tanh_slope_of_tail, 4, Math::tanh_slope_of_tail(a));
    TOLVA_OPERATION(sigmoid_slope_of_tail, 4, Math::sigmoid_slope_of_tail(a));
    TOLVA_OPERATION(clamp_finite, 4, Math::clamp_finite(a));
    TOLVA_OPERATION(add_error, 2, Math::add_error(a, b));
    TOLVA_OPERATION(pow, 1, Math::pow(a, b));
    case Opcode::gelu_of_sum:
      return map<T, 4, true>(operands, [](V a, V b, V) { return a + b; });
    default:
      return;
  }
}

template <class T>
TOLVA_INLINE void perform(Opcode op, const Operands& operands) {
  using V = Vec<T>;
  switch (op) {
    TOLVA_OPERATION(copy, 4, a);
    TOLVA_OPERATION(negate, 4, -a);
    TOLVA_OPERATION(abs, 4, cpu::absolute(a));
    TOLVA_OPERATION(add, 4, a + b);
    TOLVA_OPERATION(subtract, 4, a - b);
    TOLVA_OPERATION(multiply, 4, a * b);
    case Opcode::limit_multiply:
      TOLVA_OPERATION(absorbing_multiply, 4, ((a == 0) | (b == 0)) ? V{} : a * b);
      TOLVA_OPERATION(divide, 4, a / b);
      TOLVA_OPERATION(multiply_add, 4, cpu::multiply_add(a, b, c));
      TOLVA_OPERATION(sum_plus, 4, (a + b) + c);
      TOLVA_OPERATION(sum_times, 4, (a + b) * c);
      TOLVA_OPERATION(difference_plus, 4, (a - b) + c);
      TOLVA_OPERATION(difference_times, 4, (a - b) * c);
      TOLVA_OPERATION(product_plus, 4, rounded(a * b) + c);
      TOLVA_OPERATION(product_times, 4, (a * b) * c);
      TOLVA_OPERATION(less, 4, a < b ? 1 : V{});
      TOLVA_OPERATION(less_equal, 4, a <= b ? 1 : V{});
      TOLVA_OPERATION(equal, 4, a == b ? 1 : V{});
      TOLVA_OPERATION(not_equal, 4, a != b ? 1 : V{});
      TOLVA_OPERATION(both, 4, ((a != 0) & (b != 0)) ? 1 : V{});
      TOLVA_OPERATION(either, 4, ((a != 0) | (b != 0)) ? 1 : V{});
      TOLVA_OPERATION(min, 4, a != a ? a : a < b ? a : b);
      TOLVA_OPERATION(max, 4, a != a ? a : a > b ? a : b);
      TOLVA_OPERATION(select, 4, a != 0 ? b : c);
    default:
      return call_function<T>(op, Operands(operands));
  }
}

#undef TOLVA_OPERATION

template <class T>
void execute(std::span<const Instruction> instructions, std::byte* const* registers, int blocks,
             const std::byte* streamed) {
  for (const auto& [op, uniform, out, in] : instructions) {
    perform<T>(op, {registers[out],
                    {registers[in[0]], registers[in[1]], registers[in[2]]},
                    uniform,
                    blocks,
                    registers[out] == streamed});
  }
}

template <class T>
void fill_block(std::byte* block, double value) {
  for (int vector = 0; vector < block_vectors; ++vector) {
    cpu::store(reinterpret_cast<T*>(block) + vector * lanes<T>, cpu::broadcast(static_cast<T>(value)));
  }
}

template <class T, class Stored>
constexpr bool converts_in_vectors =
    std::is_same_v<T, Stored> || (std::is_same_v<T, float> && is_half_v<Stored>);

template <class T>
void fill_run(T* tile, T value, std::int64_t count) {
  for (; count >= lanes<T>; count -= lanes<T>, tile += lanes<T>) cpu::store(tile, cpu::broadcast(value));
  if (count > 0) cpu::store_first(tile, cpu::broadcast(value), static_cast<int>(count));
}

template <class To, class From>
void convert_strided(To* target, std::int64_t target_stride, const From* source, std::int64_t source_stride,
                     std::int64_t count) {
  for (; count > 0; --count, target += target_stride, source += source_stride) *target = convert<To>(*source);
}

template <class To, class From>
TOLVA_INLINE void convert_adjacent(To* target, const From* source, std::int64_t count) {
  constexpr int width = sizeof(cpu::Loaded<From>) / sizeof(cpu::Lane<cpu::Loaded<From>>);
  for (; count >= width; count -= width, target += width, source += width)
    cpu::store(target, cpu::load(source));
  const int rest = static_cast<int>(count);
  if (rest > 0) cpu::store_first(target, cpu::load_first(source, rest), rest);
}

template <class T>
void load(std::byte* memory, const std::byte* tensor, const Footprint& footprint) {
  T* tile = reinterpret_cast<T*>(memory);
  visit_dtype(footprint.dtype, [&]<class Stored>() {
    if constexpr (!is_complex_v<Stored>) {
      for (const auto [offset, count] : footprint.runs) {
        const Stored* source = reinterpret_cast<const Stored*>(tensor) + offset;
        if (footprint.stride == 0) {
          fill_run(tile, convert<T>(*source), count);
        } else if (footprint.stride != 1 || !converts_in_vectors<T, Stored>) {
          convert_strided(tile, 1, source, footprint.stride, count);
        } else if constexpr (converts_in_vectors<T, Stored>) {
          convert_adjacent(tile, source, count);
        }
        tile += count;
      }
    }
  });
  constexpr std::int64_t block_items = block_bytes / sizeof(T);
  fill_run(tile, T{0}, (reinterpret_cast<T*>(memory) - tile) & (block_items - 1));
}

template <class T>
void store(const std::byte* memory, std::byte* tensor, const Footprint& footprint) {
  const T* tile = reinterpret_cast<const T*>(memory);
  visit_dtype(footprint.dtype, [&]<class Stored>() {
    if constexpr (!std::is_integral_v<Stored>) {
      for (const auto [offset, count] : footprint.runs) {
        Stored* target = reinterpret_cast<Stored*>(tensor) + offset;
        if (footprint.stride != 1 || !converts_in_vectors<T, Stored>) {
          convert_strided(target, footprint.stride, tile, 1, count);
        } else if constexpr (converts_in_vectors<T, Stored>) {
          convert_adjacent(target, tile, count);
        }
        tile += count;
      }
    }
  });
}

template <class T>
void fold(const std::byte* memory, int count, int width, std::byte* sums) {
  const T* tile = reinterpret_cast<const T*>(memory);
  T* target = reinterpret_cast<T*>(sums);
  for (int begin = 0; begin < count; begin += width) {
    const int end = std::min(count, begin + width);
    Vec<T> total{};
    for (int at = begin; at < end; at += lanes<T>)
      total += cpu::load_first(tile + at, std::min(lanes<T>, end - at));
    *target++ = cpu::reduce_add(total);
  }
}

template <class T>
void sum(const SumStage& stage, const std::byte* source, std::byte* target, std::int64_t begin,
         std::int64_t end) {
  while (begin < end) {
    const std::int64_t column = begin % stage.width;
    const T* group = reinterpret_cast<const T*>(source) + begin / stage.width * stage.length;
    const auto count = std::min<std::int64_t>({lanes<T>, stage.width - column, end - begin});
    Vec<T> total{};
    for (std::int64_t at = column; at < stage.length;) {
      // A sum of short sums rounds less than one long one.
      Vec<T> part{};
      for (int term = 0; term < 8 && at < stage.length; ++term, at += stage.width) {
        part += cpu::load_first(group + at, static_cast<int>(std::min(count, stage.length - at)));
      }
      total += part;
    }
    cpu::store_first(reinterpret_cast<T*>(target) + begin, total, static_cast<int>(count));
    begin += count;
  }
}

/// A tree, whose error grows with the logarithm of the length and whose order depends on nothing else.
template <class T>
Vec<T> sum_of_long_row(const T* row, std::int64_t length) {
  constexpr int stretch = 4 * lanes<T>;
  if (length > 8 * stretch) {
    const std::int64_t half = length / (2 * stretch) * stretch;
    return sum_of_long_row(row, half) + sum_of_long_row(row + half, length - half);
  }
  Vec<T> parts[4] = {};
  for (; length >= stretch; length -= stretch, row += stretch) {
#pragma GCC unroll 4
    for (int part = 0; part < 4; ++part) parts[part] += cpu::load(row + part * lanes<T>);
  }
  for (; length >= lanes<T>; length -= lanes<T>, row += lanes<T>) parts[0] += cpu::load(row);
  if (length > 0) parts[1] += cpu::load_first(row, static_cast<int>(length));
  return (parts[0] + parts[1]) + (parts[2] + parts[3]);
}

template <class T>
TOLVA_INLINE T sum_of_row(const T* row, std::int64_t length) {
  if (length > lanes<T>) return cpu::reduce_add(sum_of_long_row(row, length));
  return cpu::reduce_add(cpu::load_first(row, static_cast<int>(length)));
}

template <class V>
TOLVA_INLINE cpu::Lane<V> largest_lane(V value) {
  using T = cpu::Lane<V>;
  if constexpr (sizeof(V) == 2 * sizeof(T)) {
    return std::max<T>(value[0], value[1]);
  } else {
    Vec<T, sizeof(V) / sizeof(T) / 2> halves[2];
    std::memcpy(halves, &value, sizeof(V));
    return largest_lane(halves[0] > halves[1] ? halves[0] : halves[1]);
  }
}

template <class T>
TOLVA_INLINE T max_of_row(const T* row, std::int64_t length) {
  constexpr T nan = std::numeric_limits<T>::quiet_NaN();
  if (length < lanes<T>) {
    T most = row[0];
    bool has_nan = false;
    for (std::int64_t at = 0; at < length; ++at) {
      most = most > row[at] ? most : row[at];
      has_nan |= __builtin_isnan(row[at]) != 0;
    }
    return has_nan ? nan : most;
  }
  // The last vector may overlap the one before it.
  Vec<T> most = cpu::load(row + length - lanes<T>);
  auto has_nan = most != most;  // NOLINT(misc-redundant-expression)
  for (std::int64_t at = 0; at + lanes<T> < length; at += lanes<T>) {
    const Vec<T> next = cpu::load(row + at);
    most = most > next ? most : next;
    has_nan |= next != next;  // NOLINT(misc-redundant-expression)
  }
  return cpu::any_lane(has_nan) ? nan : largest_lane(most);
}

template <class T>
void across(Opcode op, const std::byte* source, std::byte* target, std::int64_t rows, std::int64_t length) {
  const T* in = reinterpret_cast<const T*>(source);
  T* out = reinterpret_cast<T*>(target);
  if (op == Opcode::row_sum) {
    for (std::int64_t row = 0; row < rows; ++row) out[row] = sum_of_row(in + row * length, length);
  } else if (op == Opcode::row_max) {
    for (std::int64_t row = 0; row < rows; ++row) out[row] = max_of_row(in + row * length, length);
  } else if (op == Opcode::row_first) {
    for (std::int64_t row = 0; row < rows; ++row) out[row] = in[row * length];
  } else if (op == Opcode::spread) {
    // From the end, so that no value is overwritten before it is read.
    for (std::int64_t row = rows; row-- > 0;) fill_run(out + row * length, in[row], length);
  } else {
    fill_run(out, T{0}, rows * length);
    for (std::int64_t row = 0; row < rows; ++row) out[row * length] = 1;
  }
}

template <class T>
constexpr Routines table = {sizeof(T), execute<T>, fill_block<T>, load<T>,
                            store<T>,  fold<T>,    sum<T>,        across<T>};

}  // namespace

template <>
const Routines& routines<cpu::compiled_isa>(bool in_double) {
  return in_double ? table<double> : table<float>;
}

}  // namespace tolva::detail::kernel
