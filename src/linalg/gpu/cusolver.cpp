// Large matrices through cuSOLVER, which is loaded on first need.

#include "linalg/gpu/cusolver.hpp"

#include <algorithm>
#include <vector>

#include "core/message.hpp"
#include "gpu/cuda/libraries.hpp"
#include "gpu/handles.hpp"

namespace tolva::detail::linalg {
namespace {

using gpu::Library;
using std::int64_t;
using std::size_t;

constexpr int CUDA_R_32F = 0;
constexpr int CUDA_R_64F = 1;
constexpr int CUDA_C_32F = 4;
constexpr int CUDA_C_64F = 5;
constexpr int CUBLAS_FILL_MODE_LOWER = 0;
constexpr int CUSOLVER_EIG_MODE_NOVECTOR = 0;
constexpr int CUSOLVER_EIG_MODE_VECTOR = 1;
constexpr int CUSOLVER_STATUS_ALLOC_FAILED = 2;

struct Cusolver {
  Library library{gpu::cuda::cusolver_library};
  TOLVA_ENTRY(cusolverDnCreate, int(void**));
  TOLVA_ENTRY(cusolverDnCreateParams, int(void**));
  TOLVA_ENTRY(cusolverDnSetStream, int(void*, void*));
  TOLVA_ENTRY(cusolverDnXsyevd_bufferSize, int(void*, void*, int, int, int64_t, int, const void*, int64_t,
                                               int, const void*, int, size_t*, size_t*));
  TOLVA_ENTRY(cusolverDnXsyevd, int(void*, void*, int, int, int64_t, int, void*, int64_t, int, void*, int,
                                    void*, size_t, void*, size_t, int*));
  TOLVA_ENTRY(cusolverDnXgesvdp_bufferSize,
              int(void*, void*, int, int, int64_t, int64_t, int, const void*, int64_t, int, const void*, int,
                  const void*, int64_t, int, const void*, int64_t, int, size_t*, size_t*));
  TOLVA_ENTRY(cusolverDnXgesvdp,
              int(void*, void*, int, int, int64_t, int64_t, int, void*, int64_t, int, void*, int, void*,
                  int64_t, int, void*, int64_t, int, void*, size_t, void*, size_t, int*, double*));
  TOLVA_ENTRY(cusolverDnXgesvd_bufferSize,
              int(void*, void*, signed char, signed char, int64_t, int64_t, int, const void*, int64_t, int,
                  const void*, int, const void*, int64_t, int, const void*, int64_t, int, size_t*, size_t*));
  TOLVA_ENTRY(cusolverDnXgesvd,
              int(void*, void*, signed char, signed char, int64_t, int64_t, int, void*, int64_t, int, void*,
                  int, void*, int64_t, int, void*, int64_t, int, void*, size_t, void*, size_t, int*));
};

/// Since CUDA 12.6.
struct BatchedEigensolver {
  Library library{gpu::cuda::cusolver_library};
  TOLVA_ENTRY(cusolverGetVersion, int(int*));
  TOLVA_ENTRY(cusolverDnXsyevBatched_bufferSize,
              int(void*, void*, int, int, int64_t, int, const void*, int64_t, int, const void*, int, size_t*,
                  size_t*, int64_t));
  TOLVA_ENTRY(cusolverDnXsyevBatched, int(void*, void*, int, int, int64_t, int, void*, int64_t, int, void*,
                                          int, void*, size_t, void*, size_t, int*, int64_t));
};

template <class Api>
struct Optional {
  const Api* api = nullptr;

  Optional() {
    try {
      api = &gpu::load<Api>();
    } catch (const RuntimeError& error) {
      if (log_enabled()) log_line(error.what());
    }
  }
};

void check(int status) {
  if (status == CUSOLVER_STATUS_ALLOC_FAILED) fail<MemoryError>("cuSOLVER ran out of memory");
  if (status != 0) fail<RuntimeError>("cuSOLVER failed with status ", status);
}

/// Null where the routine is missing, or in a release before 11.7.2, where it can give wrong vectors.
const BatchedEigensolver* batched_eigensolver() {
  const BatchedEigensolver* const batched = gpu::load<Optional<BatchedEigensolver>>().api;
  int version = 0;
  if (batched != nullptr) check(batched->cusolverGetVersion(&version));
  return version >= 11702 ? batched : nullptr;
}

template <auto create>
void* create_handle() {
  void* handle = nullptr;
  check((gpu::load<Cusolver>().*create)(&handle));
  return handle;
}

int data_type(DType type) {
  if (is_complex(type)) return type == DType::complex64 ? CUDA_C_32F : CUDA_C_64F;
  return type == DType::float32 ? CUDA_R_32F : CUDA_R_64F;
}

class Driver {
 public:
  Driver(Call& call, const DenseProblem& dense) : call_(call), dense_(dense) {
    check(api_.cusolverDnSetStream(handle_, call.stream().handle));
  }

  void eigh() {
    const int64_t batch = dense_.a.shape[0];
    const BatchedEigensolver* const batched = batched_eigensolver();
    // The batched routine indexes with 32 bits, and its work arrays are several times its input.
    const int64_t most = (int64_t{1} << 26) / (n_ * n_);
    const bool together = batched != nullptr && most > 0;
    for (int64_t matrix = 0; matrix < batch; matrix += together ? most : 1) {
      const auto run = [&](auto routine, auto... rest) {
        check(routine(handle_, params_, job_, CUBLAS_FILL_MODE_LOWER, n_, type_, at(dense_.a, matrix), n_,
                      real_, at(dense_.values, matrix), type_, rest...));
      };
      if (together) {
        const int64_t count = std::min(most, batch - matrix);
        run(batched->cusolverDnXsyevBatched_bufferSize, &device_bytes_, &host_bytes_, count);
        reserve();
        // Some releases read their workspace before they write it.
        gpu::fill_bytes(device_, 0, device_bytes_, call_.stream());
        run(batched->cusolverDnXsyevBatched, device_, device_bytes_, host_.data(), host_bytes_,
            status(matrix), count);
      } else {
        run(api_.cusolverDnXsyevd_bufferSize, &device_bytes_, &host_bytes_);
        reserve();
        run(api_.cusolverDnXsyevd, device_, device_bytes_, host_.data(), host_bytes_, status(matrix));
      }
    }
    if (!host_.empty()) gpu::synchronize(call_.stream());
  }

  // The polar method is the fastest by far, but perturbs a matrix that is nearly singular, and says so.
  void svd(const std::vector<SvdMethod>& methods) {
    const size_t bytes = m_ * n_ * item_size(dense_.a.dtype);
    std::byte* const copy = call_.allocate(bytes);
    for (int64_t matrix = 0; matrix < std::ssize(methods); ++matrix) {
      if (methods[matrix] == SvdMethod::qr) svd_by_qr(matrix, copy);
      if (methods[matrix] != SvdMethod::polar) continue;
      gpu::copy_bytes(copy, at(dense_.a, matrix), bytes, call_.stream());
      const auto run = [&](auto routine, auto... rest) {
        check(routine(handle_, params_, job_, dense_.full ? 0 : 1, m_, n_, type_, copy, m_, real_,
                      at(dense_.values, matrix), type_, at(dense_.left, matrix), m_, type_,
                      at(dense_.right, matrix), n_, type_, rest...));
      };
      double perturbation = 0;
      int failure = 0;
      run(api_.cusolverDnXgesvdp_bufferSize, &device_bytes_, &host_bytes_);
      reserve();
      run(api_.cusolverDnXgesvdp, device_, device_bytes_, host_.data(), host_bytes_, status(matrix),
          &perturbation);
      gpu::copy_bytes(&failure, status(matrix), sizeof(failure), call_.stream());
      gpu::synchronize(call_.stream());
      if (failure != 0 || !(perturbation <= static_cast<double>(n_) * epsilon_of(dense_.a.dtype)))
        svd_by_qr(matrix, copy);
    }
  }

 private:
  void svd_by_qr(int64_t matrix, void* vh) {
    const auto job = static_cast<signed char>(!dense_.vectors ? 'N' : dense_.full ? 'A' : 'S');
    const auto run = [&](auto routine, auto... rest) {
      check(routine(handle_, params_, job, job, m_, n_, type_, at(dense_.a, matrix), m_, real_,
                    at(dense_.values, matrix), type_, at(dense_.left, matrix), m_, type_, vh, n_, type_,
                    rest...));
    };
    run(api_.cusolverDnXgesvd_bufferSize, &device_bytes_, &host_bytes_);
    reserve();
    run(api_.cusolverDnXgesvd, device_, device_bytes_, host_.data(), host_bytes_, status(matrix));
    if (dense_.vectors) {
      Stack square{vh, dense_.a.dtype, call_.device(), {1, n_, n_}, {0, n_, 1}};
      const Stack v = adjoint(square);
      square.data = at(dense_.right, matrix);
      call_.copy(v, square);
    }
    gpu::synchronize(call_.stream());
  }

  int* status(int64_t matrix) const { return static_cast<int*>(at(dense_.status, matrix)); }

  void reserve() {
    host_.resize(std::max(host_.size(), host_bytes_));
    if (device_bytes_ <= device_capacity_) return;
    device_ = call_.allocate(device_bytes_);
    device_capacity_ = device_bytes_;
  }

  Call& call_;
  const DenseProblem& dense_;
  const Cusolver& api_ = gpu::load<Cusolver>();
  const gpu::DeviceGuard guard_{call_.device().index};
  void* handle_ = gpu::thread_handle(create_handle<&Cusolver::cusolverDnCreate>, call_.device().index);
  void* params_ = gpu::thread_handle(create_handle<&Cusolver::cusolverDnCreateParams>, call_.device().index);
  int64_t m_ = dense_.rows;
  int64_t n_ = dense_.columns;
  int type_ = data_type(dense_.a.dtype);
  int real_ = data_type(dense_.values.dtype);
  int job_ = dense_.vectors ? CUSOLVER_EIG_MODE_VECTOR : CUSOLVER_EIG_MODE_NOVECTOR;
  void* device_ = nullptr;
  size_t device_capacity_ = 0;
  size_t device_bytes_ = 0;
  size_t host_bytes_ = 0;
  std::vector<std::byte> host_;
};

}  // namespace

bool prefers_cusolver(const Problem& problem, DType type, int device) {
  const int n = problem.columns;
  if (n <= 128) return false;
  const double entries = static_cast<double>(problem.rows) * n;
  if (problem.reading == Reading::general) {
    // cuSOLVER takes SVDs one by one, while each of ours has a multiprocessor to itself.
    const double side_by_side = static_cast<double>(std::min<Index>(problem.batch, 64));
    if (n <= 512 && side_by_side > entries / (164 * 164)) return false;
  } else if (problem.batch >= 8) {
    // Ours wins for as long as a matrix and its small arrays fit shared memory.
    const double bytes = (n + 8.0) * (round_up(n, 16) + 2) * item_size(type);
    if (bytes <= gpu::device_info(device).shared_bytes_per_block) return false;
  }
  return gpu::load<Optional<Cusolver>>().api != nullptr;
}

void eigh_by_cusolver(Call& call, const DenseProblem& dense) { Driver(call, dense).eigh(); }

void svd_by_cusolver(Call& call, const DenseProblem& dense, const std::vector<SvdMethod>& methods) {
  Driver(call, dense).svd(methods);
}

}  // namespace tolva::detail::linalg
