// Durations are floating-point seconds, so that no timeout can overflow.
#pragma once

#include <poll.h>

#include <algorithm>
#include <chrono>
#include <limits>

namespace ucc_safe {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using namespace std::chrono_literals;

inline constexpr Seconds kForever{std::numeric_limits<double>::infinity()};

// The longest that a waiter sleeps before it checks its deadline and runs its CancelCheck.
inline constexpr Seconds kCancelCheckInterval = 50ms;

// Polls `done` for about `limit`, and returns its last result. Async-signal-safe.
bool wait_briefly(std::chrono::milliseconds limit, auto done) {
  for (auto waited = 0ms; !done(); ++waited, poll(nullptr, 0, 1)) {
    if (waited == limit) {
      return false;
    }
  }
  return true;
}

// Counts at most 500 ms between two reads, so that deadlines do not expire while the job is
// suspended. Read it at least twice a second.
class Stopwatch {
 public:
  Seconds elapsed(Clock::time_point now = Clock::now()) {
    total_ += std::clamp<Seconds>(now - last_, 0s, 500ms);
    last_ = std::max(last_, now);
    return total_;
  }

 private:
  Clock::time_point last_ = Clock::now();
  Seconds total_{};
};

}  // namespace ucc_safe
