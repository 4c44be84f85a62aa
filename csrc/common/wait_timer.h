// Measures how long the program waits for one call.
#pragma once

#include <pthread.h>

#include <atomic>
#include <ctime>
#include <optional>

#include "common/clock.h"

namespace ucc_safe {

// Nobody tells us when a thread blocks on a future, as DDP's does. So for an async call, the time
// counts in which the call is held up and the thread that made it is not running.
class WaitTimer {
 public:
  struct Result {
    std::optional<Clock::time_point> since;
    Seconds worked{};
  };

  // On the thread that makes an async call, before it submits it.
  void note_caller() { pthread_getcpuclockid(pthread_self(), &caller_); }
  // Any thread may call these two.
  void note_blocked() { blocked_since_.store(Clock::now(), std::memory_order_relaxed); }
  void note_unblocked() { blocked_since_.store({}, std::memory_order_relaxed); }

  // These two are for the thread that drives the call.
  void note_held_up(Clock::time_point now) {
    if (!held_up_since_ && !is_blocked()) {
      held_up_since_ = now;
      run_time_before_ = run_time();
    }
  }
  Result result() const {
    if (is_blocked()) {
      return {blocked_since_.load(std::memory_order_relaxed), {}};
    }
    return {held_up_since_, held_up_since_ ? Seconds(run_time() - run_time_before_) : 0s};
  }

 private:
  bool is_blocked() const {
    return blocked_since_.load(std::memory_order_relaxed) != Clock::time_point();
  }
  // A thread that has ended waits for nothing, and so counts as running.
  Seconds run_time() const {
    timespec time{};
    return clock_gettime(caller_, &time) == 0 ? Seconds(time.tv_sec + time.tv_nsec * 1e-9)
                                              : Seconds(Clock::now().time_since_epoch());
  }

  clockid_t caller_ = CLOCK_MONOTONIC;
  std::atomic<Clock::time_point> blocked_since_{};
  std::optional<Clock::time_point> held_up_since_;
  Seconds run_time_before_{};
};

}  // namespace ucc_safe
