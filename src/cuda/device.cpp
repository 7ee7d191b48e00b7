#include "cuda/device.hpp"

#include <array>
#include <vector>

#include "core/message.hpp"
#include "cuda/driver.hpp"

namespace tolva::detail::cuda {
namespace {

constexpr int CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16;
constexpr int CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE = 38;
constexpr int CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR = 39;
constexpr int CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75;
constexpr int CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76;
constexpr int CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR = 81;
constexpr int CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97;
constexpr int CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED = 115;
constexpr int CU_MEM_ALLOCATION_TYPE_PINNED = 1;
constexpr int CU_MEM_LOCATION_TYPE_DEVICE = 1;
constexpr int CU_MEMPOOL_ATTR_RELEASE_THRESHOLD = 4;
constexpr int CU_STREAM_CAPTURE_STATUS_NONE = 0;

// CUmemPoolProps.
struct PoolProperties {
  int allocation_type = CU_MEM_ALLOCATION_TYPE_PINNED;
  int handle_types = 0;
  int location_type = CU_MEM_LOCATION_TYPE_DEVICE;
  int location_id = 0;
  std::array<std::uint64_t, 9> unused{};
};
static_assert(sizeof(PoolProperties) == 88);

// A context costs hundreds of megabytes, so it is retained only on devices that get work.
struct PrimaryContext {
  void* handle = nullptr;

  explicit PrimaryContext(int device) {
    driver().check(driver().cuDevicePrimaryCtxRetain(&handle, device), "creating a CUDA context");
  }
};

// Our own pool, since the default one's settings belong to the application.
struct Pool {
  void* handle = nullptr;

  explicit Pool(const DeviceInfo& info) {
    const Driver& api = driver();
    const RelaxedCapture relaxed;
    const PoolProperties properties{.location_id = info.index};
    api.check(api.cuMemPoolCreate(&handle, &properties), "creating a GPU memory pool");
    std::uint64_t kept_bytes = info.memory_bytes / 32;
    api.check(api.cuMemPoolSetAttribute(handle, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept_bytes),
              "setting up a GPU memory pool");
  }
};

struct Gpu {
  int handle = 0;
  DeviceInfo info;
  bool has_pools = false;  // Some virtual GPUs have none.
  mutable std::atomic<const PrimaryContext*> context = nullptr;
  mutable std::atomic<const Pool*> pool = nullptr;

  void query(const Driver& api, int index) {
    constexpr std::string_view action = "querying a GPU";
    api.check(api.cuDeviceGet(&handle, index), action);
    const auto attribute = [&](int which) {
      int value = 0;
      api.check(api.cuDeviceGetAttribute(&value, which, handle), action);
      return value;
    };
    std::array<char, 256> name{};
    api.check(api.cuDeviceGetName(name.data(), name.size() - 1, handle), action);
    api.check(api.cuDeviceTotalMem_v2(&info.memory_bytes, handle), action);
    info.index = index;
    info.name = name.data();
    info.arch = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    info.multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
    info.threads_per_multiprocessor = attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR);
    info.shared_bytes_per_block = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    info.shared_bytes_per_multiprocessor =
        attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR);
    info.l2_bytes = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE);
    has_pools = attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED) != 0;
  }
};

struct Gpus {
  std::vector<Gpu> all;

  Gpus() {
    const Driver& api = driver();
    int count = 0;
    api.check(api.cuDeviceGetCount(&count), "counting GPUs");
    all = std::vector<Gpu>(count);
    for (int index = 0; index < count; ++index) all[index].query(api, index);
  }
};

const Gpu& gpu(int index) {
  const std::vector<Gpu>& all = load<Gpus>().all;
  if (index < 0 || index >= std::ssize(all)) {
    fail<ValueError>("there is no device cuda:", index, "; the number of GPUs is ", all.size());
  }
  return all[index];
}

}  // namespace

int device_count() { return static_cast<int>(load<Gpus>().all.size()); }

const DeviceInfo& device_info(int index) { return gpu(index).info; }

DeviceGuard::DeviceGuard(int device) {
  const Driver& api = driver();
  const Gpu& target = gpu(device);
  void* const wanted = get_or_make(target.context, target.handle).handle;
  void* current = nullptr;
  api.check(api.cuCtxGetCurrent(&current), "reading the CUDA context");
  if (current == wanted) return;
  api.check(api.cuCtxPushCurrent_v2(wanted), "selecting a GPU");
  pushed_ = true;
}

DeviceGuard::~DeviceGuard() {
  void* popped = nullptr;
  if (pushed_) load<Driver>().cuCtxPopCurrent_v2(&popped);
}

void* allocate(std::size_t bytes, Stream stream) {
  if (bytes == 0) return nullptr;
  const DeviceGuard guard(stream.device);
  const Driver& api = driver();
  const Gpu& target = gpu(stream.device);
  void* memory = nullptr;
  int result = CUDA_ERROR_OUT_OF_MEMORY;
  if (bytes <= target.info.memory_bytes) {
    result = target.has_pools
                 ? api.cuMemAllocFromPoolAsync(&memory, bytes, get_or_make(target.pool, target.info).handle,
                                               stream.handle)
                 : api.cuMemAlloc_v2(&memory, bytes);
  }
  if (result != 0) {
    api.raise(result,
              concat("allocating ", format_bytes(static_cast<double>(bytes)), " on cuda:", stream.device));
  }
  return memory;
}

void release(void* memory, Stream stream) noexcept {
  if (memory == nullptr) return;
  try {
    const DeviceGuard guard(stream.device);
    if (gpu(stream.device).has_pools) {
      driver().cuMemFreeAsync(memory, stream.handle);
    } else {
      driver().cuMemFree_v2(memory);
    }
  } catch (const std::exception&) {
    return;  // In a forked child, or once the driver has shut down, there is nothing to give back.
  }
}

void copy_bytes(void* target, const void* source, std::size_t bytes, Stream stream) {
  if (bytes == 0) return;
  const DeviceGuard guard(stream.device);
  driver().check(driver().cuMemcpyAsync(target, source, bytes, stream.handle), "copying GPU memory");
}

void fill_bytes(void* target, std::uint8_t value, std::size_t bytes, Stream stream) {
  if (bytes == 0) return;
  const DeviceGuard guard(stream.device);
  driver().check(driver().cuMemsetD8Async(target, value, bytes, stream.handle), "filling GPU memory");
}

void synchronize(Stream stream) {
  const DeviceGuard guard(stream.device);
  driver().check(driver().cuStreamSynchronize(stream.handle), "waiting for the GPU");
}

bool is_capturing(Stream stream) {
  if (stream.handle == nullptr) return false;  // The legacy stream cannot be captured.
  const DeviceGuard guard(stream.device);
  int status = CU_STREAM_CAPTURE_STATUS_NONE;
  driver().check(driver().cuStreamIsCapturing(stream.handle, &status), "querying a stream");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

}  // namespace tolva::detail::cuda
