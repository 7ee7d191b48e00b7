#include "cpu/parallel.hpp"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <exception>

#include "core/message.hpp"
#include "core/numeric.hpp"
#include "tolva/settings.hpp"

namespace tolva {
namespace {

constexpr int max_threads = 4096;
std::atomic<int> requested_threads = 0;

// libgomp's child would wait for pool threads that fork() did not copy. Ending the forking thread's pool
// first lets both processes start a new one.
[[maybe_unused]] const int fork_handler =
    pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);

}  // namespace

void set_num_threads(int count) {
  if (count < 0 || count > max_threads) {
    detail::fail<ValueError>("set_num_threads: the count must be from 1 to ", max_threads,
                             ", or 0 for OpenMP's setting, but is ", count);
  }
  requested_threads = count;
}

int get_num_threads() {
  const int requested = requested_threads;
  return requested > 0 ? requested : omp_get_max_threads();
}

namespace detail::cpu {

void parallel_tasks(std::int64_t tasks, int threads, FunctionRef<void(std::int64_t, int)> body) {
  if (tasks <= 1 || threads <= 1) {
    for (std::int64_t task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  std::atomic<std::int64_t> next = 0;
  std::atomic_flag failed;
  std::exception_ptr failure;
  // The team keeps its size when tasks are few, since libgomp ends the threads that a smaller one leaves out.
#pragma omp parallel num_threads(std::max(threads, get_num_threads()))
  {
    const int thread = omp_get_thread_num();
    try {
      for (std::int64_t task = 0; thread < threads && (task = next++) < tasks;) body(task, thread);
    } catch (...) {
      next = tasks;
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void parallel_for(std::int64_t count, std::int64_t grain,
                  FunctionRef<void(std::int64_t, std::int64_t)> body) {
  if (count <= grain) {
    if (count > 0) body(0, count);
    return;
  }
  const int threads = get_num_threads();
  const std::int64_t length = round_up(ceil_div(count, threads), std::max<std::int64_t>(grain, 1));
  parallel_tasks(ceil_div(count, length), threads,
                 [&](std::int64_t task, int) { body(task * length, std::min(count, (task + 1) * length)); });
}

}  // namespace detail::cpu
}  // namespace tolva
