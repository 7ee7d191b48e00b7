#include "core/mutex.hpp"

#include <pthread.h>

#include <unordered_set>

namespace tolva::detail {
namespace {

struct Registry {
  std::mutex mutex;
  std::unordered_set<ForkSafeMutex*> members;
};

Registry& registry();

void lock_all() {
  registry().mutex.lock();
  for (ForkSafeMutex* member : registry().members) member->lock();
}

void unlock_all() {
  for (ForkSafeMutex* member : registry().members) member->unlock();
  registry().mutex.unlock();
}

Registry& registry() {
  // Never destroyed: other threads may still be computing while the process exits.
  static Registry* const instance = [] {
    auto* made = new Registry;
    pthread_atfork(lock_all, unlock_all, unlock_all);
    return made;
  }();
  return *instance;
}

}  // namespace

ForkSafeMutex::ForkSafeMutex() {
  const std::lock_guard lock(registry().mutex);
  registry().members.insert(this);
}

ForkSafeMutex::~ForkSafeMutex() {
  const std::lock_guard lock(registry().mutex);
  registry().members.erase(this);
}

}  // namespace tolva::detail
