// Loops over rows as CUDA text.
#pragma once

#include <string>

#include "kernel/gpu/row_variant.hpp"

namespace tolva::detail::kernel {

/// A whole source file with the kernel tolva_rows.
std::string print_row_kernel(const ScheduledLoop& schedule, const RowVariant& variant);

}  // namespace tolva::detail::kernel
