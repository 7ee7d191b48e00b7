// The pieces of CUDA text that all printers use.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "core/function_ref.hpp"
#include "kernel/graph.hpp"

namespace tolva::detail::kernel {

/// Replaces each $0 to $9 in `pattern`.
std::string fill(std::string_view pattern, std::initializer_list<std::string_view> parts);

std::string_view flag(bool value);
std::string variable(Id id);
std::string literal(double value);

/// `scope` goes before the name of a function.
std::string expression(const Node& node, FunctionRef<std::string(Id)> value_of,
                       std::string_view scope = "op::");

}  // namespace tolva::detail::kernel
