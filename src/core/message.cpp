#include "core/message.hpp"

#include <array>
#include <cstdio>
#include <cstdlib>
#include <iomanip>
#include <string_view>

#include "tolva/settings.hpp"

namespace tolva {

std::ostream& operator<<(std::ostream& stream, DType type) { return stream << name(type); }

std::ostream& operator<<(std::ostream& stream, Device device) {
  return device.is_cuda() ? stream << "cuda:" << device.index : stream << "cpu";
}

std::string_view version() { return TOLVA_VERSION; }

namespace detail {

std::string format_dims(std::span<const std::int64_t> dims) {
  std::string text = "(";
  for (const std::int64_t dim : dims) text += (text.size() > 1 ? ", " : "") + std::to_string(dim);
  return text + (dims.size() == 1 ? ",)" : ")");
}

std::string format_bytes(double bytes) {
  constexpr std::array units = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  std::size_t unit = 0;
  for (; bytes >= 1024 && unit + 1 < units.size(); ++unit) bytes /= 1024;
  return concat(std::setprecision(4), bytes, " ", units[unit]);
}

bool log_enabled() {
  static const bool enabled = [] {
    const char* value = std::getenv("TOLVA_LOG");
    return value != nullptr && *value != '\0' && std::string_view(value) != "0";
  }();
  return enabled;
}

void log_line(const std::string& line) { std::fprintf(stderr, "tolva: %s\n", line.c_str()); }

}  // namespace detail
}  // namespace tolva
