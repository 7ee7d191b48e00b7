#include "cuda/compiler.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <chrono>

#include "core/cache.hpp"
#include "core/message.hpp"
#include "cuda/disk_cache.hpp"
#include "cuda/library.hpp"

namespace tolva::detail::cuda {
namespace {

constexpr int NVRTC_ERROR_OUT_OF_MEMORY = 1;
constexpr int oldest_arch = 75;

std::atomic<std::int64_t> compiles = 0;

struct Nvrtc {
  Library library{"nvrtc"};
  TOLVA_ENTRY(nvrtcVersion, int(int*, int*));
  TOLVA_ENTRY(nvrtcGetErrorString, const char*(int));
  TOLVA_ENTRY(nvrtcGetNumSupportedArchs, int(int*));
  TOLVA_ENTRY(nvrtcGetSupportedArchs, int(int*));
  TOLVA_ENTRY(nvrtcCreateProgram,
              int(void**, const char*, const char*, int, const char* const*, const char* const*));
  TOLVA_ENTRY(nvrtcDestroyProgram, int(void**));
  TOLVA_ENTRY(nvrtcCompileProgram, int(void*, int, const char* const*));
  TOLVA_ENTRY(nvrtcGetProgramLogSize, int(void*, std::size_t*));
  TOLVA_ENTRY(nvrtcGetProgramLog, int(void*, char*));
  TOLVA_ENTRY(nvrtcGetCUBINSize, int(void*, std::size_t*));
  TOLVA_ENTRY(nvrtcGetCUBIN, int(void*, char*));
  TOLVA_ENTRY(nvrtcGetPTXSize, int(void*, std::size_t*));
  TOLVA_ENTRY(nvrtcGetPTX, int(void*, char*));
  int major = 0;
  int minor = 0;
  std::vector<int> archs;  // Ascending.

  Nvrtc() {
    check(nvrtcVersion(&major, &minor));
    int count = 0;
    check(nvrtcGetNumSupportedArchs(&count));
    archs.resize(count);
    check(nvrtcGetSupportedArchs(archs.data()));
    // NVRTC opens this by name alone, and some releases do not look in their own folder.
    const std::string path = library.path();
    dlopen(concat(path.substr(0, path.rfind('/') + 1), "libnvrtc-builtins.so.", major, ".", minor).c_str(),
           RTLD_LAZY | RTLD_LOCAL);
  }

  void check(int result) const {
    if (result == NVRTC_ERROR_OUT_OF_MEMORY) fail<MemoryError>("NVRTC ran out of memory");
    if (result != 0) fail<RuntimeError>("NVRTC failed: ", nvrtcGetErrorString(result));
  }

  std::string read(void* program, int (*get_size)(void*, std::size_t*), int (*get)(void*, char*)) const {
    std::size_t size = 0;
    check(get_size(program, &size));
    std::string bytes(size, '\0');
    check(get(program, bytes.data()));
    return bytes;
  }
};

// Only the headers that a source reaches go to NVRTC and into its key. One that is named in a comment or in a
// branch not taken comes along, which does no harm.
void add_included(std::string_view text, std::vector<EmbeddedHeader>& found) {
  for (const EmbeddedHeader& header : embedded_headers()) {
    if (std::ranges::find(found, header.name, &EmbeddedHeader::name) == found.end() &&
        text.find('"' + std::string(header.name) + '"') != std::string_view::npos) {
      found.push_back(header);
      add_included(header.text, found);
    }
  }
}

}  // namespace

Compilation::Compilation(const KernelSource& source, int arch) : source_(source) {
  if (arch < oldest_arch) {
    fail<RuntimeError>("tolva needs a GPU of compute capability 7.5 or later, not ", arch / 10, ".",
                       arch % 10);
  }
  int target = oldest_arch;
  for (const int known : load<Nvrtc>().archs) {
    if (known <= arch) target = known;
  }
  as_ptx_ = target != arch;
  options_ = {
      concat("--gpu-architecture=", as_ptx_ ? "compute_" : "sm_", target, !as_ptx_ && arch == 90 ? "a" : ""),
      "--std=c++20", "--device-as-default-execution-space", "--no-source-include"};
  if (source.needs_toolkit_headers) options_.push_back("--include-path=" + toolkit_headers());
  options_.insert(options_.end(), source.options.begin(), source.options.end());
  add_included(source.text, headers_);
}

std::string Compilation::image() const {
  const Nvrtc& api = load<Nvrtc>();
  CacheKey key;
  key.add(api.major, api.minor, options_, source_.text);
  for (const auto& [name, text] : headers_) key.add(std::string_view(name), std::string_view(text));

  const DiskCache cache;
  const auto start = std::chrono::steady_clock::now();
  std::optional<std::string> image = cache.find(key.bytes());
  const bool cached = image.has_value();
  if (!cached) {
    image = compile();
    cache.store(key.bytes(), *image);
  }
  if (log_enabled()) {
    const auto elapsed = (std::chrono::steady_clock::now() - start) / std::chrono::milliseconds(1);
    log_line(concat(cached ? "read cached" : "compiled", " kernel ", source_.entry, " for ",
                    options_[0].substr(options_[0].find('=') + 1), " in ", elapsed, " ms"));
  }
  return *std::move(image);
}

std::string Compilation::compile() const {
  const Nvrtc& api = load<Nvrtc>();
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const EmbeddedHeader& header : headers_) {
    names.push_back(header.name);
    texts.push_back(header.text);
  }
  std::vector<const char*> options(options_.size());
  std::ranges::transform(options_, options.begin(), [](const std::string& option) { return option.c_str(); });

  void* program = nullptr;
  api.check(api.nvrtcCreateProgram(&program, source_.text.c_str(), "kernel.cu",
                                   static_cast<int>(names.size()), texts.data(), names.data()));
  const std::unique_ptr<void*, int (*)(void**)> owner(&program, api.nvrtcDestroyProgram);
  ++compiles;
  const int result = api.nvrtcCompileProgram(program, static_cast<int>(options.size()), options.data());
  if (result != 0 && result != NVRTC_ERROR_OUT_OF_MEMORY) {
    const std::string log = api.read(program, api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog);
    fail<RuntimeError>("compiling kernel ", source_.entry, " failed: ", api.nvrtcGetErrorString(result), "\n",
                       log.substr(0, log.find('\0')));
  }
  api.check(result);
  return as_ptx_ ? api.read(program, api.nvrtcGetPTXSize, api.nvrtcGetPTX)
                 : api.read(program, api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN);
}

int compiler_release() { return load<Nvrtc>().major; }

std::int64_t compile_count() { return compiles; }

}  // namespace tolva::detail::cuda
