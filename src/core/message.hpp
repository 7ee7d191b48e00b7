// Text for errors, plans and the log.
#pragma once

#include <cstdint>
#include <ostream>
#include <span>
#include <sstream>
#include <string>

#include "tolva/error.hpp"
#include "tolva/tensor.hpp"

namespace tolva {
std::ostream& operator<<(std::ostream& stream, DType type);
std::ostream& operator<<(std::ostream& stream, Device device);
}  // namespace tolva

namespace tolva::detail {

/// The parts, printed one after the other. The locale is fixed, since the text may be source code.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream stream;
  stream.imbue(std::locale::classic());
  (stream << ... << parts);
  return stream.str();
}

template <class E, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw E(concat(parts...));
}

/// "(2, 3)"
std::string format_dims(std::span<const std::int64_t> dims);

/// "1.5 MiB"
std::string format_bytes(double bytes);

/// Whether TOLVA_LOG asks for a line per plan and compile.
bool log_enabled();
void log_line(const std::string& line);

}  // namespace tolva::detail
