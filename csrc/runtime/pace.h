// Counts a rank's calls, and measures the share of its time that it waits in them. Where ranks work
// in step, the slow one is the one that does not wait.
#pragma once

#include <array>
#include <deque>
#include <mutex>
#include <optional>
#include <vector>

#include "common/clock.h"

namespace ucc_safe {

// The share of time that a rank waited, over its last few windows of one length.
struct WaitShare {
  float least = 0;  // these two ignore one outlier each, such as a checkpoint
  float most = 0;
  float typical = 0;
  float calls_per_second = 0;  // 0 if the share is not known

  void fields(auto& io) { io(least, most, typical, calls_per_second); }
};

// One for each length of window. The long one sees whole steps of a job with long steps.
using WaitShares = std::vector<WaitShare>;

struct Lateness {
  double share = 0;  // of their time that the peers wait more than this rank; 0 if it is not late
  double seconds_per_call = 0;

  void fields(auto& io) { io(share, seconds_per_call); }
};

// Compares a rank with most of its peers. Returns nullopt if too little is known. A rank that
// `was_late` must catch up further, so that one near the limit does not come and go.
std::optional<Lateness> find_lateness(const WaitShares& own, const std::vector<WaitShares>& peers,
                                      bool was_late);

// Thread-safe.
class Pace {
 public:
  struct Totals {
    std::uint64_t calls = 0;
    std::uint64_t bytes = 0;
    Clock::time_point last_finish = Clock::now();
  };

  // Counts a call that has just finished. The program has waited for it since `awaited`, if at all,
  // but has `worked` for part of that time.
  void add_call(std::uint64_t bytes, std::optional<Clock::time_point> awaited, Seconds worked);
  void add_wait(Seconds waited);  // of a device

  Totals totals() const;
  WaitShares shares() const;

 private:
  struct Mark {
    Clock::time_point time = Clock::now();
    std::uint64_t calls = 0;
    Seconds waited{};
  };

  struct Series {
    Seconds window;
    std::deque<Mark> marks = std::deque<Mark>(1);  // the ends of the last few windows
  };

  mutable std::mutex mutex_;
  Totals totals_;
  Seconds waited_{};
  Clock::time_point last_wait_end_{};
  std::array<Series, 2> series_{Series{750ms}, Series{30s}};
};

}  // namespace ucc_safe
