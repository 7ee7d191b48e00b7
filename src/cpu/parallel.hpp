// All CPU threading goes through here.
#pragma once

#include <cstdint>

#include "core/function_ref.hpp"

namespace tolva::detail::cpu {

/// Runs `body(task, thread)` for each task below `tasks`, handing them out in order to at most `threads`
/// threads. `thread` is below `threads` and picks per-thread scratch; results must not depend on it. The
/// first exception is rethrown.
void parallel_tasks(std::int64_t tasks, int threads, FunctionRef<void(std::int64_t task, int thread)> body);

/// Cuts [0, count) into one range per thread, each starting at a multiple of `grain`, and runs
/// `body(begin, end)` on each. A count of at most `grain` stays on the calling thread.
void parallel_for(std::int64_t count, std::int64_t grain,
                  FunctionRef<void(std::int64_t begin, std::int64_t end)> body);

}  // namespace tolva::detail::cpu
