// Process-wide settings.
#pragma once

#include <string_view>

#include "tolva/export.hpp"

namespace tolva {

/// The release, such as "0.1.0".
TOLVA_API std::string_view version();

/// Sets the number of CPU threads. With 0, the default, OpenMP's own setting holds.
TOLVA_API void set_num_threads(int count);
TOLVA_API int get_num_threads();

/// The instruction set of the CPU kernels in use: "baseline", "avx2", "avx512" or "neon".
TOLVA_API std::string_view instruction_set();

}  // namespace tolva
