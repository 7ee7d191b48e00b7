#include "cuda/library.hpp"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <mutex>
#include <utility>
#include <vector>

#include "core/message.hpp"
#include "core/mutex.hpp"

namespace tolva::detail::cuda {
namespace {

constexpr std::string_view install_toolkit =
    "Install it with `pip install 'tolva[cu13]'` (or 'tolva[cu12]' for a CUDA 12 driver), or set CUDA_HOME "
    "to a CUDA toolkit";

struct Description {
  std::string_view name;
  std::string_view title;
  std::array<const char*, 2> files;  // In CUDA 13 and 12.
  std::string_view remedy;
};

constexpr std::array<Description, 4> descriptions = {{
    {"cuda", "the NVIDIA driver", {"libcuda.so.1", "libcuda.so.1"}, "Install a driver for CUDA 12 or later"},
    {"nvrtc", "NVRTC", {"libnvrtc.so.13", "libnvrtc.so.12"}, install_toolkit},
    {"cublas", "cuBLAS", {"libcublas.so.13", "libcublas.so.12"}, install_toolkit},
    {"cusolver", "cuSOLVER", {"libcusolver.so.12", "libcusolver.so.11"}, install_toolkit},
}};

const Description& describe(std::string_view name) {
  for (const Description& description : descriptions) {
    if (description.name == name) return description;
  }
  fail<ValueError>("unknown CUDA library '", name, "'");
}

struct Search {
  Locator locator;
  bool exclusive = false;

  std::string locate(std::string_view name) const { return locator ? locator(name) : std::string(); }
};

struct SearchSetting {
  ForkSafeMutex mutex;
  // Shared, so that no locator is copied or destroyed under the lock.
  std::shared_ptr<const Search> search = std::make_shared<Search>();
};

SearchSetting& setting() {
  static auto* const instance = new SearchSetting;
  return *instance;
}

std::shared_ptr<const Search> current_search() {
  const std::lock_guard lock(setting().mutex);
  return setting().search;
}

std::vector<std::string> toolkit_roots() {
  std::vector<std::string> roots;
  for (const char* variable : {"CUDA_HOME", "CUDA_PATH"}) {
    const char* root = std::getenv(variable);
    if (root != nullptr && *root != '\0') roots.emplace_back(root);
  }
  roots.emplace_back("/usr/local/cuda");
  return roots;
}

void* open_in_folder(const Description& library, const std::string& folder, int flags) {
  for (const char* file : library.files) {
    if (void* handle = dlopen((folder + file).c_str(), flags)) return handle;
  }
  return nullptr;
}

void* open_library(const Description& library) {
  constexpr int flags = RTLD_LAZY | RTLD_LOCAL;
  const auto search = current_search();
  if (!search->exclusive) {
    if (void* handle = open_in_folder(library, "", flags | RTLD_NOLOAD)) return handle;
  }
  std::string problem = "was not found";
  if (const std::string path = search->locate(library.name); !path.empty()) {
    if (void* handle = dlopen(path.c_str(), flags)) return handle;
    problem = concat("could not be loaded (", dlerror(), ")");
  }
  if (!search->exclusive) {
    if (void* handle = open_in_folder(library, "", flags)) return handle;
    for (const std::string& root : toolkit_roots()) {
      if (void* handle = open_in_folder(library, root + "/lib64/", flags)) return handle;
    }
  }
  fail<RuntimeError>(library.title, " ", problem, ". ", library.remedy);
}

}  // namespace

void set_locator(Locator locator, bool exclusive) {
  auto search = std::make_shared<const Search>(Search{std::move(locator), exclusive});
  const std::lock_guard lock(setting().mutex);
  setting().search.swap(search);
}

Library::Library(std::string_view name) : name_(describe(name).name), handle_(open_library(describe(name))) {}

void* Library::symbol(const char* name) const {
  if (void* address = dlsym(handle_, name)) return address;
  fail<RuntimeError>(path(), " is too old: it lacks ", name, ". ", describe(name_).remedy);
}

std::string Library::path() const {
  const link_map* map = nullptr;
  return dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 ? map->l_name : std::string(name_);
}

std::string toolkit_headers() {
  const auto search = current_search();
  if (std::string folder = search->locate("headers"); !folder.empty()) return folder;
  if (!search->exclusive) {
    for (const std::string& root : toolkit_roots()) {
      if (access((root + "/include/cuda_fp16.h").c_str(), R_OK) == 0) return root + "/include";
    }
  }
  fail<RuntimeError>("the CUDA header cuda_fp16.h was not found. ", install_toolkit);
}

}  // namespace tolva::detail::cuda
