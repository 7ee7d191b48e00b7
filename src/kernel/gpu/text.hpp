// The pieces of CUDA text that all printers use.
#pragma once

#include <initializer_list>
#include <string>
#include <string_view>

#include "core/function_ref.hpp"
#include "kernel/gpu/variant.hpp"
#include "kernel/loop.hpp"

namespace tolva::detail::kernel {

/// Replaces each $0 to $9 in `pattern`.
std::string fill(std::string_view pattern, std::initializer_list<std::string_view> parts);

std::string_view flag(bool value);
std::string variable(Id id);
std::string literal(double value);
std::string_view name(Access access);
/// The index of the step at `time`.
std::string_view clock_of(const Loop& loop);
std::string member_function(std::string_view head, const std::string& body);

/// Visits the ports of that role that have a node.
void for_ports(const Loop& loop, Role role, FunctionRef<void(std::size_t port, Id node)> visit);

/// `scope` goes before the name of a function.
std::string expression(const Node& node, FunctionRef<std::string(Id)> value_of,
                       std::string_view scope = "op::");

}  // namespace tolva::detail::kernel
