// Works out from the ranks' statuses who waits for whom. Ranks here are job ranks.
#pragma once

#include <set>

#include "runtime/rank_status.h"

namespace ucc_safe {

class WaitGraph {
 public:
  // `rank` waits in `wait` for `target`.
  struct Edge {
    int rank = 0;
    const Wait* wait = nullptr;
    int target = 0;
  };
  using Path = std::vector<Edge>;

  struct Deadlock {
    Path cycle;
    std::vector<int> ranks;  // those in the cycle, and those that wait behind it
  };

  struct Chain {
    std::vector<int> ends;  // the ranks that are waited for, and wait for nobody
    Path path;              // leads to one of them; empty if none is reached through other ranks
    std::set<int> ranks;    // all that it passes
  };

  // Ignores waits that are shorter than `shortest`. `statuses` must outlive the graph.
  WaitGraph(const Statuses& statuses, Seconds shortest);

  // The ranks that have not done their part of a wait. For a recv from any rank, one is enough.
  std::vector<int> awaited(int rank, const Wait& wait) const;
  // The union of those over the waits that hold `rank` up.
  std::vector<int> awaited(int rank) const;
  Chain follow(const std::vector<int>& ranks) const;

  // Cycles that nothing can end: no rank in them can act, and each of its waits is hopeless.
  std::vector<Deadlock> certain_deadlocks() const;
  // Cycles that another thread, a callback or an expiring wait might yet end.
  std::vector<Deadlock> possible_deadlocks() const;

 private:
  // The members of a wait's group that have not made a collective, or have not joined the group.
  const std::vector<int>& missing(const Wait& wait) const;
  std::vector<int> members(const Wait& wait) const;
  bool may_match(int rank, const Wait& wait, int peer) const;
  std::optional<Edge> edge_into(const std::set<int>& ranks, int rank, const Wait& wait) const;
  std::vector<const Wait*> waits_holding_up(int rank) const;
  // Drops ranks until each has an edge to one that remains.
  std::vector<Deadlock> reduce(
      const std::function<std::optional<Edge>(const std::set<int>&, int)>& edge_of) const;

  const Statuses& statuses_;
  const Seconds shortest_;
  // All members of a group wait in one call, so this saves a factor of n.
  mutable std::map<std::tuple<GroupId, std::uint64_t, bool, std::vector<int>>, std::vector<int>>
      missing_;
};

}  // namespace ucc_safe
