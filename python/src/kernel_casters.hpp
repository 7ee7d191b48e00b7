// An Argument of a kernel is a float or an array.
#pragma once

#include <nanobind/stl/vector.h>

#include "casters.hpp"
#include "tolva/kernel.hpp"

namespace nanobind::detail {

template <>
struct type_caster<tolva::Argument> {
  NB_TYPE_CASTER(tolva::Argument, const_name("Array | float"))

  bool from_python(handle source, std::uint32_t, cleanup_list*) noexcept {
    if (PyFloat_Check(source.ptr())) {
      value = PyFloat_AS_DOUBLE(source.ptr());
      return true;
    }
    tolva::TensorView tensor;
    if (!tolva::python::read_array(source, tensor)) return false;
    value = std::move(tensor);
    return true;
  }
};

}  // namespace nanobind::detail
