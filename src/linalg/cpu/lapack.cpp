// Large matrices through LAPACK's divide-and-conquer drivers, which are found at run time.

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>
#include <mutex>
#include <optional>
#include <string>

#include "core/message.hpp"
#include "core/mutex.hpp"
#include "cpu/memory.hpp"
#include "cpu/parallel.hpp"
#include "linalg/backends.hpp"
#include "tolva/linalg.hpp"
#include "tolva/settings.hpp"

namespace tolva::detail::linalg {
namespace {

void* find_in_system(const char* routine) {
  static void* const library = [] {
    void* found = nullptr;
    for (const char* name : {"libopenblas.so.0", "liblapack.so.3"}) {
      if (found == nullptr) found = dlopen(name, RTLD_LAZY | RTLD_LOCAL);
    }
    return found;
  }();
  if (library == nullptr) return nullptr;
  void* const fortran = dlsym(library, concat(routine, "_").c_str());
  return fortran != nullptr ? fortran : dlsym(library, routine);
}

std::atomic<tolva::linalg::LapackLookup> lookup = find_in_system;

void* find(const char* name) {
  const auto chosen = lookup.load();
  return chosen != nullptr ? chosen(name) : nullptr;
}

void* find_routine(bool hermitian, DType type) {
  const char prefix = "sdcz"[static_cast<int>(type) - static_cast<int>(DType::float32)];
  return find(concat(prefix, !hermitian ? "gesdd" : is_complex(type) ? "heevd" : "syevd").c_str());
}

/// Keeps OpenBLAS on the calling thread for a scope. Its own pool would fight ours for the cores, and gains
/// little on matrices of these sizes. Despite the routine's name, the setting holds for the whole process.
class SerialBlas {
 public:
  SerialBlas() {
    const std::lock_guard lock(state_.mutex);
    if (set_threads_ != nullptr && state_.users++ == 0) state_.threads = set_threads_(1);
  }
  ~SerialBlas() {
    const std::lock_guard lock(state_.mutex);
    if (set_threads_ != nullptr && --state_.users == 0) set_threads_(state_.threads);
  }
  SerialBlas(const SerialBlas&) = delete;
  SerialBlas& operator=(const SerialBlas&) = delete;

 private:
  struct State {
    ForkSafeMutex mutex;
    int users = 0;
    int threads = 0;
  };

  static State& shared_state() {
    static auto* const state = new State;
    return *state;
  }

  int (*set_threads_)(int) = reinterpret_cast<int (*)(int)>(find("openblas_set_num_threads_local"));
  State& state_ = shared_state();
};

/// Fortran takes every argument by address, and then the length of each string.
template <class... Arguments>
void call_fortran(void* routine, Arguments*... arguments) {
  reinterpret_cast<void (*)(Arguments*..., std::size_t, std::size_t)>(routine)(arguments..., 1, 1);
}

/// A routine with its work arrays, for one thread.
class Driver {
 public:
  Driver(const DenseProblem& dense, void* routine, std::int64_t first)
      : dense_(dense), routine_(routine), type_(dense.a.dtype), m_(dense.rows), n_(dense.columns) {
    const std::size_t n = n_;
    real_count_ =
        static_cast<int>(dense.hermitian ? 1 + 5 * n + 2 * n * n : n * std::max(5 * n + 7, 2 * (m_ + n) + 1));
    integer_count_ = 3 + 8 * n_;
    if (is_complex(type_))
      reals_ = cpu::allocate(static_cast<std::size_t>(real_count_) * item_size(real_type(type_)));
    integers_ = cpu::allocate(integer_count_ * sizeof(int));

    work_ = cpu::allocate(item_size(type_));
    solve(first);
    // The size comes back as a floating number, which may have been rounded down.
    const double size = real_type(type_) == DType::float32 ? *reinterpret_cast<float*>(work_.get())
                                                           : *reinterpret_cast<double*>(work_.get());
    work_count_ =
        static_cast<int>(std::min<double>(std::ceil(size * (1 + 1e-6)), std::numeric_limits<int>::max()));
    work_ = cpu::allocate(static_cast<std::size_t>(work_count_) * item_size(type_));
  }

  void solve(std::int64_t matrix) {
    void* const a = at(dense_.a, matrix);
    void* const values = at(dense_.values, matrix);
    void* const status = at(dense_.status, matrix);
    const char* const job = !dense_.vectors ? "N" : dense_.hermitian ? "V" : dense_.full ? "A" : "S";
    if (dense_.hermitian && is_complex(type_)) {
      call_fortran(routine_, job, "L", &n_, a, &n_, values, work_.get(), &work_count_, reals_.get(),
                   &real_count_, integers_.get(), &integer_count_, status);
    } else if (dense_.hermitian) {
      call_fortran(routine_, job, "L", &n_, a, &n_, values, work_.get(), &work_count_, integers_.get(),
                   &integer_count_, status);
    } else if (is_complex(type_)) {
      call_fortran(routine_, job, &m_, &n_, a, &m_, values, at(dense_.left, matrix), &m_,
                   at(dense_.right, matrix), &n_, work_.get(), &work_count_, reals_.get(), integers_.get(),
                   status);
    } else {
      call_fortran(routine_, job, &m_, &n_, a, &m_, values, at(dense_.left, matrix), &m_,
                   at(dense_.right, matrix), &n_, work_.get(), &work_count_, integers_.get(), status);
    }
  }

 private:
  const DenseProblem& dense_;
  void* routine_;
  DType type_;
  int m_;
  int n_;
  int work_count_ = -1;  // Which asks for the size.
  int real_count_;
  int integer_count_;
  cpu::Buffer work_;
  cpu::Buffer reals_;
  cpu::Buffer integers_;
};

}  // namespace

bool prefers_lapack(const Problem& problem, DType type) {
  if (problem.columns <= 64) return false;
  // Lanes beat LAPACK for as long as they are mostly full and stay near the cache.
  const bool fills_lanes = problem.batch * item_size(real_type(type)) >= Index{48} * get_num_threads();
  if (problem.columns <= 128 && problem.rows <= 256 && fills_lanes) return false;
  const double largest =
      static_cast<double>(problem.rows) * std::max(5.1 * problem.columns, problem.full ? problem.rows : 0.0);
  return largest < std::numeric_limits<int>::max() &&
         find_routine(problem.reading != Reading::general, type) != nullptr;
}

void solve_by_lapack(const DenseProblem& dense) {
  void* const routine = find_routine(dense.hermitian, dense.a.dtype);
  if (routine == nullptr) fail<RuntimeError>("LAPACK was taken away during a call");
  const std::int64_t batch = dense.a.shape[0];
  const int threads = get_num_threads();
  const bool side_by_side = 2 * batch > threads || Index{dense.rows} * dense.columns <= Index{512} * 512;
  std::optional<SerialBlas> serial;
  if (side_by_side) serial.emplace();
  cpu::parallel_for(batch, side_by_side ? 1 : batch, [&](std::int64_t begin, std::int64_t end) {
    Driver driver(dense, routine, begin);
    for (std::int64_t matrix = begin; matrix < end; ++matrix) driver.solve(matrix);
  });
}

}  // namespace tolva::detail::linalg

void tolva::linalg::set_lapack(LapackLookup lookup) { detail::linalg::lookup = lookup; }
