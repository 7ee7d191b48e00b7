#include "cuda/status.hpp"

#include "cuda/disk_cache.hpp"
#include "cuda/driver.hpp"
#include "tolva/error.hpp"

namespace tolva::detail::cuda {

Status status() {
  Status report;
  report.cache_folder = DiskCache::default_folder();
  for (const std::string name : {"cuda", "nvrtc", "cublas", "cusolver", "headers"}) {
    try {
      report.libraries.push_back({name, name == "headers" ? toolkit_headers() : Library(name).path(), ""});
    } catch (const Error& error) {
      report.libraries.push_back({name, "", error.what()});
    }
  }
  try {
    driver().cuDriverGetVersion(&report.driver_version);
    for (int index = 0; index < device_count(); ++index) report.devices.push_back(device_info(index));
    if (report.devices.empty()) report.problem = "the driver sees no GPU";
  } catch (const Error& error) {
    report.problem = error.what();
  }
  return report;
}

}  // namespace tolva::detail::cuda
