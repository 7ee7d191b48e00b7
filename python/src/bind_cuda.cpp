// The CUDA runtime's settings and reports.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "casters.hpp"
#include "cuda/compiler.hpp"
#include "cuda/library.hpp"
#include "cuda/status.hpp"

namespace tolva::python {
namespace {

namespace cuda = detail::cuda;

// Python is asked only once a library is needed, so importing tolva costs nothing.
std::string locate(std::string_view library) {
  const HeldGil gil;
  return nb::cast<std::string>(nb::module_::import_("tolva._cuda").attr("locate")(library));
}

}  // namespace

void bind_cuda(nb::module_& module) {
  cuda::set_locator(locate);
  module.def("search_only_through_locator", [] { cuda::set_locator(locate, true); });
  module.def("compile_count", cuda::compile_count);
  module.def("status", cuda::status, WithoutGil());

  nb::class_<cuda::DeviceInfo>(module, "DeviceInfo")
      .def_ro("index", &cuda::DeviceInfo::index)
      .def_ro("name", &cuda::DeviceInfo::name)
      .def_ro("arch", &cuda::DeviceInfo::arch)
      .def_ro("multiprocessors", &cuda::DeviceInfo::multiprocessors)
      .def_ro("memory_bytes", &cuda::DeviceInfo::memory_bytes);
  nb::class_<cuda::Status::Library>(module, "Library")
      .def_ro("name", &cuda::Status::Library::name)
      .def_ro("path", &cuda::Status::Library::path)
      .def_ro("problem", &cuda::Status::Library::problem);
  nb::class_<cuda::Status>(module, "Status")
      .def_ro("devices", &cuda::Status::devices)
      .def_ro("problem", &cuda::Status::problem)
      .def_ro("driver_version", &cuda::Status::driver_version)
      .def_ro("libraries", &cuda::Status::libraries)
      .def_ro("cache_folder", &cuda::Status::cache_folder);
}

}  // namespace tolva::python
