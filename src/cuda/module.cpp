#include "cuda/module.hpp"

#include <list>

#include "core/cache.hpp"
#include "core/message.hpp"
#include "cuda/compiler.hpp"
#include "cuda/driver.hpp"

namespace tolva::detail::cuda {
namespace {

constexpr int CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES = 1;
constexpr int CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8;
constexpr int CUDA_ERROR_NOT_FOUND = 500;

constexpr std::size_t default_shared_bytes = std::size_t{48} << 10;

struct Retired {
  int device;
  void* module;
};

struct Modules {
  BoundedCache<Module> cache{2048};
  ForkSafeMutex mutex;
  std::list<Retired> retired;
};

Modules& modules() {
  static auto* const instance = new Modules;
  return *instance;
}

std::string release_advice(const Driver& api) {
  int version = 0;
  api.cuDriverGetVersion(&version);
  const int release = version / 1000;
  if (compiler_release() <= release) return "";
  return concat("NVRTC is from CUDA ", compiler_release(), " but the driver is for CUDA ", release,
                ": update the driver, or install 'tolva[cu", release, "]' in place of the newer libraries");
}

}  // namespace

std::shared_ptr<const Module> Module::get(const KernelSource& source, int device) {
  CacheKey key;
  key.add(device, source.entry, source.text, source.options, source.needs_toolkit_headers);
  auto module = modules().cache.get(key, [&] { return std::make_shared<const Module>(device); });
  module->load(source);
  return module;
}

void Module::load(const KernelSource& source) const {
  std::unique_lock lock(loading_);
  if (function_ != nullptr) return;
  lock.unlock();
  const Compilation compilation(source, device_info(device_).arch);
  lock.lock();
  if (function_ != nullptr) return;

  const Driver& api = driver();
  const RelaxedCapture relaxed;
  const std::string action = "loading kernel " + source.entry;
  if (module_ == nullptr) {
    void* module = nullptr;
    if (const int result = api.cuModuleLoadData(&module, compilation.image().c_str()); result != 0) {
      api.raise(result, action, release_advice(api));
    }
    module_ = module;
  }
  void* function = nullptr;
  if (const int result = api.cuModuleGetFunction(&function, module_, source.entry.c_str()); result != 0) {
    api.raise(result, action, result == CUDA_ERROR_NOT_FOUND ? "It must be declared extern \"C\"" : "");
  }
  int shared_bytes = 0;
  api.check(api.cuFuncGetAttribute(&shared_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function), action);
  static_shared_bytes_ = shared_bytes;
  function_ = function;
}

Module::~Module() {
  if (module_ == nullptr || captured_) return;
  const std::lock_guard lock(modules().mutex);
  modules().retired.push_back({device_, module_});
}

void Module::unload_retired(int device) {
  std::vector<void*> unused;
  {
    const std::lock_guard lock(modules().mutex);
    modules().retired.remove_if([&](const Retired& retired) {
      if (retired.device == device) unused.push_back(retired.module);
      return retired.device == device;
    });
  }
  if (unused.empty()) return;
  const RelaxedCapture relaxed;
  for (void* module : unused) driver().cuModuleUnload(module);
}

void* Module::function(unsigned shared_bytes) const {
  // The limit is raised once and all the way, so that threads with different needs do not race.
  if (std::size_t{shared_bytes} + static_shared_bytes_ > default_shared_bytes && !has_all_shared_memory_) {
    const int most = device_info(device_).shared_bytes_per_block - static_cast<int>(static_shared_bytes_);
    const RelaxedCapture relaxed;
    driver().check(
        driver().cuFuncSetAttribute(function_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most),
        "granting shared memory");
    has_all_shared_memory_ = true;
  }
  return function_;
}

void Module::keep_if_captured(Stream stream) const {
  if (!captured_ && is_capturing(stream)) captured_ = true;
}

}  // namespace tolva::detail::cuda
