// Time. Durations are floating-point seconds, so that no timeout is long enough to overflow.
#pragma once

#include <algorithm>
#include <chrono>
#include <limits>

namespace ucc_safe {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using namespace std::chrono_literals;

inline constexpr Seconds kForever{std::numeric_limits<double>::infinity()};

// No waiter sleeps longer than this before it looks at its deadline and its CancelCheck.
inline constexpr Seconds kCancelCheckInterval = 50ms;

// Counts only the time during which its owner kept looking, so that a job that was suspended does
// not wake to expired deadlines. Read it at least twice a second.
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
