#pragma once

#include <mutex>

namespace tolva::detail {

/// A mutex that is held across fork(), so that a child never inherits it locked by a thread it lacks.
/// Never take one while holding another, and do not create or destroy one while holding one.
class ForkSafeMutex {
 public:
  ForkSafeMutex();
  ~ForkSafeMutex();
  ForkSafeMutex(const ForkSafeMutex&) = delete;
  ForkSafeMutex& operator=(const ForkSafeMutex&) = delete;

  void lock() { mutex_.lock(); }
  void unlock() { mutex_.unlock(); }

 private:
  std::mutex mutex_;
};

}  // namespace tolva::detail
