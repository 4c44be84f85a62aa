#include "runtime/slow_ranks.h"

#include <cmath>
#include <iomanip>

namespace ucc_safe {

void SlowRanks::on_lateness(int job_rank, const Lateness& lateness) {
  std::unique_lock lock(mutex_);
  const bool is_first = is_slow_.insert_or_assign(job_rank, lateness.share > 0).second;
  lock.unlock();
  const std::vector<int> world = job_.world();
  if (is_first && lateness.share > 0 && world.front() == job_.self() && contains(world, job_rank)) {
    log(Level::Warning, cat(job_.name(job_rank, index_of(world, job_rank)), " is slow: it comes ",
                            std::fixed, std::setprecision(1), 1e3 * lateness.seconds_per_call,
                            " ms late to a call on average, and its peers spend ",
                            std::lround(100 * lateness.share), "% of their time waiting for it"));
  }
}

std::optional<Lateness> SlowRanks::assess(const WaitShares& own) {
  const auto gone = job_.view().peer_states();
  std::vector<WaitShares> peers;
  for (const auto& [neighbour, shares] : neighbours_) {
    if (!gone.contains(neighbour)) {
      peers.push_back(shares);
    }
  }
  const bool was_late = contains(list(), job_.self());
  const auto lateness = find_lateness(own, peers, was_late);
  if (!lateness || (lateness->share > 0) == was_late) {
    return std::nullopt;
  }
  on_lateness(job_.self(), *lateness);
  return lateness;
}

std::vector<int> SlowRanks::list() const {
  const auto gone = job_.view().peer_states();
  std::vector<int> ranks;
  const std::scoped_lock lock(mutex_);
  for (const auto& [job_rank, is_slow] : is_slow_) {
    if (is_slow && !gone.contains(job_rank)) {
      ranks.push_back(job_rank);
    }
  }
  return ranks;
}

}  // namespace ucc_safe
