#include "kernel/gpu/text.hpp"

#include <array>
#include <bit>
#include <charconv>
#include <cmath>

namespace tolva::detail::kernel {
namespace {

/// Each comparison is the whole condition of a `?:`. For one that is cast or joined to another, NVRTC walks
/// every path to its operands, which takes exponential time.
std::string_view pattern_of(Opcode op) {
  // clang-format off
  switch (op) {
    case Opcode::negate: return "-$0";
    case Opcode::add: return "$0 + $1";
    case Opcode::subtract: return "$0 - $1";
    case Opcode::multiply: return "$0 * $1";
    case Opcode::divide: case Opcode::quotient: return "$0 / $1";
    case Opcode::less: return "$0 < $1 ? Real(1) : Real(0)";
    case Opcode::less_equal: return "$0 <= $1 ? Real(1) : Real(0)";
    case Opcode::equal: return "$0 == $1 ? Real(1) : Real(0)";
    case Opcode::not_equal: return "$0 != $1 ? Real(1) : Real(0)";
    case Opcode::both: return "$0 == 0 ? Real(0) : $1 != 0 ? Real(1) : Real(0)";
    case Opcode::either: return "$0 != 0 ? Real(1) : $1 != 0 ? Real(1) : Real(0)";
    case Opcode::select: return "$0 != 0 ? $1 : $2";
    default: return arity(op) == 1 ? "$4$3($0)" : arity(op) == 2 ? "$4$3($0, $1)" : "$4$3($0, $1, $2)";
  }
  // clang-format on
}

}  // namespace

std::string fill(std::string_view pattern, std::initializer_list<std::string_view> parts) {
  std::string text;
  for (std::size_t at = 0; at < pattern.size(); ++at) {
    if (pattern[at] == '$') {
      text += parts.begin()[pattern[++at] - '0'];
    } else {
      text += pattern[at];
    }
  }
  return text;
}

std::string_view flag(bool value) { return value ? "true" : "false"; }
std::string variable(Id id) { return "v" + std::to_string(id); }

std::string literal(double value) {
  if (!std::isfinite(value))
    return fill("Real(__uint_as_float($0U))",
                {std::to_string(std::bit_cast<std::uint32_t>(static_cast<float>(value)))});
  std::array<char, 32> digits{};
  const std::string text(digits.data(),
                         std::to_chars(digits.begin(), digits.end(), value, std::chars_format::general).ptr);
  // The compiler refuses a constant that overflows or underflows in float.
  const bool fits = value == 0 || (std::abs(value) > 0x1p-149 && std::abs(value) < 0x1p127);
  return fill(fits ? "Real($0$1)" : "convert<Real>($0$1)",
              {text, text.find_first_of(".e") == std::string::npos ? ".0" : ""});
}

std::string_view name(Access access) {
  constexpr std::array<std::string_view, 4> names = {"packed", "repeated", "strided", "folded"};
  return names[static_cast<std::size_t>(access)];
}

std::string_view clock_of(const Loop& loop) { return loop.counts_down ? "at.steps() - 1 - time" : "time"; }

std::string member_function(std::string_view head, const std::string& body) {
  return fill("\n  TOLVA_DEVICE $0 {\n$1  }\n", {head, body});
}

void for_ports(const Loop& loop, Role role, FunctionRef<void(std::size_t port, Id node)> visit) {
  for (std::size_t port = 0; port < loop.ports.size(); ++port) {
    if (loop.ports[port].role == role && loop.ports[port].node != no_node) visit(port, loop.ports[port].node);
  }
}

std::string expression(const Node& node, FunctionRef<std::string(Id)> value_of, std::string_view scope) {
  std::array<std::string, 3> in;
  for (int index = 0; index < arity(node.op); ++index) in[index] = value_of(node.in[index]);
  return fill(pattern_of(node.op), {in[0], in[1], in[2], name(node.op), scope});
}

}  // namespace tolva::detail::kernel
