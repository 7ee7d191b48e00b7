// Each thread is a fiber that runs until it must wait, and each warp runs as far ahead as it can.
#include "block.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "fiber.hpp"

standin::Position standin_position;

namespace standin {

Block block;

namespace {

using State = Thread::State;

std::array<Thread, max_block_threads> threads;
void* scheduler = nullptr;
int votes = 0;
int released_votes = 0;
int released_threads = 0;

void wait(State state) {
  block.running->state = state;
  standin_switch(&block.running->fiber, scheduler);
}

void thread_main() {
  block.image->run(block.arguments);
  wait(State::exited);
}

void start(Thread& thread, int index) {
  constexpr std::size_t guard_bytes = std::size_t{64} << 10;
  if (thread.stack == nullptr) {
    thread.stack = static_cast<char*>(mmap(nullptr, stack_bytes, PROT_READ | PROT_WRITE,
                                           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    mprotect(thread.stack, guard_bytes, PROT_NONE);
  }
  const uint3 extent = standin_position.block_extent;
  thread.index = index;
  thread.position = {index % extent.x, index / extent.x % extent.y, index / extent.x / extent.y};
  thread.state = State::ready;
  thread.copies.clear();
  // Staggered, or the tops of all stacks would share one set of the processor's cache.
  thread.fiber = make_fiber(thread.stack + stack_bytes - std::ptrdiff_t{index % 64} * 320, thread_main);
}

// Completes the operation that `first` waits at, if all its lanes that still live have arrived.
bool meet(std::span<Thread> warp, const Thread& first) {
  const Thread::Meeting wanted = first.meeting;
  unsigned members = 0;
  for (const Thread& thread : warp) {
    const unsigned bit = 1U << thread.index % 32;
    if ((wanted.mask & bit) == 0 || thread.state == State::exited) continue;
    if (thread.state != State::at_warp || thread.meeting.mask != wanted.mask ||
        thread.meeting.operation != wanted.operation || thread.meeting.bytes != wanted.bytes) {
      return false;
    }
    members |= bit;
  }
  const std::size_t bytes = wanted.bytes;
  auto* all = static_cast<char*>(wanted.all);
  if (members != ~0U) std::memset(all, poison, 32 * bytes);
  for (std::size_t lane = 0; lane < warp.size(); ++lane) {
    if ((members >> lane & 1) != 0) std::memcpy(all + lane * bytes, warp[lane].meeting.value, bytes);
  }
  ++block.clock;
  for (Thread& thread : warp) {
    if ((members >> thread.index % 32 & 1) == 0) continue;
    if (&thread != &first) std::memcpy(thread.meeting.all, all, 32 * bytes);
    thread.meeting.mask = members;
    thread.warp_met_at = block.clock;
    thread.state = State::ready;
  }
  return true;
}

void run_warp(std::span<Thread> warp) {
  for (bool progress = true; progress;) {
    for (Thread& thread : warp) {
      if (thread.state != State::ready) continue;
      block.running = &thread;
      standin_position.thread = thread.position;
      standin_position.lane = thread.index % 32;
      standin_switch(&scheduler, thread.fiber);
      if (!block.fault.empty()) return;
    }
    progress = false;
    for (const Thread& thread : warp) progress |= thread.state == State::at_warp && meet(warp, thread);
  }
}

// Makes a waiting thread raise the fault itself, so that the report shows where it is.
void fault_in(Thread& thread, const char* message) {
  block.fault = message;
  block.running = &thread;
  standin_position.thread = thread.position;
  standin_switch(&scheduler, thread.fiber);
}

// Gives whether any thread is left.
bool release_barrier(std::span<Thread> all) {
  const auto stuck = std::ranges::find(all, State::at_warp, &Thread::state);
  if (stuck != all.end()) {
    fault_in(*stuck, "deadlock: not all lanes of the mask reach this warp operation");
    return false;
  }
  int line = 0;
  released_threads = 0;
  for (Thread& thread : all) {
    if (thread.state != State::at_barrier) continue;
    if (released_threads++ > 0 && thread.barrier_line != line) {
      fault_in(thread, "deadlock: the threads of a block wait at different barriers");
      return false;
    }
    line = thread.barrier_line;
    thread.state = State::ready;
  }
  released_votes = votes;
  votes = 0;
  return released_threads > 0;
}

void wait_or_fault(State state) {
  wait(state);
  if (!block.fault.empty()) standin_fault(block.fault.c_str());
}

}  // namespace

void run_block() {
  const uint3 extent = standin_position.block_extent;
  const std::span all(threads.data(), std::size_t{extent.x} * extent.y * extent.z);
  for (int index = 0; index < std::ssize(all); ++index) start(all[index], index);
  std::fill(block.image->shared_begin, block.image->end, poison);
  std::memset(standin_dynamic_shared, poison, block.dynamic_shared_bytes);
  votes = 0;
  do {
    block.barrier_at = ++block.clock;
    for (std::size_t first = 0; first < all.size() && block.fault.empty(); first += 32) {
      run_warp(all.subspan(first, std::min<std::size_t>(32, all.size() - first)));
    }
  } while (block.fault.empty() && release_barrier(all));
}

}  // namespace standin

using standin::block;

void standin_fault(const char* message) {
  block.fault = std::string(message);
  const char* stack = block.running->stack;
  const auto* frame = static_cast<char* const*>(__builtin_frame_address(0));
  while (static_cast<std::size_t>(reinterpret_cast<const char*>(frame) - stack) < standin::stack_bytes) {
    if (frame[1] > block.image->begin && frame[1] < block.image->end) {
      block.trace.push_back(frame[1] - 1 - block.image->begin);
    }
    frame = reinterpret_cast<char* const*>(frame[0]);
  }
  standin::wait(standin::State::exited);
  __builtin_unreachable();
}

int standin_barrier(bool predicate, int line, int* threads) {
  standin::votes += predicate ? 1 : 0;
  block.running->barrier_line = line;
  standin::wait_or_fault(standin::State::at_barrier);
  if (threads != nullptr) *threads = standin::released_threads;
  return standin::released_votes;
}

unsigned standin_gather(standin::WarpOperation operation, unsigned mask, const void* value, void* all,
                        unsigned bytes) {
  if ((mask >> standin_position.lane & 1) == 0) standin_fault("a lane is missing from its own mask");
  block.running->meeting = {operation, mask, value, all, bytes};
  standin::wait_or_fault(standin::State::at_warp);
  return block.running->meeting.mask;
}
