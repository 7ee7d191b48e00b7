// The text of equations.
#pragma once

#include <string>

#include "tolva/einsum.hpp"

namespace tolva::detail::einsum {

/// How messages show a label.
std::string label_name(const Equation& equation, Label label);

}  // namespace tolva::detail::einsum
