// Measures how long the program waits for one call.
#pragma once

#include <atomic>
#include <ctime>
#include <optional>

#include "common/clock.h"

namespace ucc_safe {

// Nobody tells us when a thread blocks on a future, as DDP's does. So for an async call, the time
// counts in which the call is held up and the thread that made it is asleep.
class WaitTimer {
 public:
  struct Result {
    std::optional<Clock::time_point> since;
    Seconds worked{};  // of the time since then
  };

  // On the thread that makes an async call, before it submits it.
  void note_caller();
  // Any thread may call these two.
  void note_blocked() { blocked_since_.store(Clock::now(), std::memory_order_relaxed); }
  void note_unblocked() { blocked_since_.store({}, std::memory_order_relaxed); }

  // These two are for the thread that drives the call.
  void note_held_up(Clock::time_point now);
  Result result() const;

 private:
  int caller_ = 0;  // a thread id
  clockid_t caller_clock_{};
  std::atomic<Clock::time_point> blocked_since_{};
  std::optional<Clock::time_point> held_up_since_;
  Seconds run_time_before_{};
};

}  // namespace ucc_safe
