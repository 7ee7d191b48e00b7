// From source text to a graph. Names end here: nothing the user wrote reaches generated code.
#pragma once

#include <string_view>

#include "kernel/graph.hpp"
#include "tolva/kernel.hpp"

namespace tolva::detail::kernel {

inline constexpr std::size_t max_names = 10000;
/// On a GPU each may repeat the operations before it.
inline constexpr int max_reductions = 64;

/// The function from the inputs, params and states to the outputs and new states. Only source that is
/// `timed` may call step().
Function parse(std::string_view operation, std::string_view source, const ScanSignature& signature,
               bool timed);

}  // namespace tolva::detail::kernel
