// Finds the ranks that are persistently late, at no cost in packets while there are none.
#pragma once

#include "bootstrap/job.h"
#include "runtime/pace.h"

namespace ucc_safe {

// Each rank's WaitShares go to its O(log n) neighbours with the failure detector's heartbeats. A
// rank compares itself with them, and tells the whole job when it turns slow or recovers. Only
// list() is thread-safe.
class SlowRanks {
 public:
  explicit SlowRanks(Job& job) : job_(job) {}

  void on_shares(int neighbour, WaitShares shares) { neighbours_[neighbour] = std::move(shares); }
  void on_lateness(int job_rank, const Lateness& lateness);
  // Returns what to tell the job, if this rank has turned slow or recovered.
  std::optional<Lateness> assess(const WaitShares& own);

  std::vector<int> list() const;  // of job ranks

 private:
  Job& job_;
  std::map<int, WaitShares> neighbours_;

  mutable std::mutex mutex_;
  std::map<int, bool> is_slow_;  // has the ranks that have ever been slow
};

}  // namespace ucc_safe
