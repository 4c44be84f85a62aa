#include "runtime/wait_graph.h"

#include <deque>

namespace ucc_safe {
namespace {

using Presence = RankStatus::Presence;

bool is_from_any_rank(const Wait& wait) { return wait.is_message() && wait.peer == Call::kAnyPeer; }

bool has_arrived(const RankStatus& status, const Wait& wait) {
  if (wait.kind == Wait::Kind::Creation) {  // the group may have no id yet
    return std::ranges::count(status.groups, checksum(wait.name), &GroupStatus::name_digest) > 0 ||
           std::ranges::any_of(status.waits, [&](const Wait& other) {
             return other.kind == Wait::Kind::Creation && other.name == wait.name;
           });
  }
  const GroupStatus* group = status.find(wait.group);
  return group != nullptr &&
         (wait.is_on_device ? group->calls_on_device : group->calls) >= wait.number;
}

GroupStatus::Traffic traffic_with(const GroupStatus& group, int peer) {
  const auto found = std::ranges::find(group.traffic, peer, &GroupStatus::Traffic::peer);
  return found == group.traffic.end() ? GroupStatus::Traffic() : *found;
}

}  // namespace

WaitGraph::WaitGraph(const Statuses& statuses, Seconds shortest)
    : statuses_(statuses), shortest_(shortest) {}

std::vector<int> WaitGraph::members(const Wait& wait) const {
  std::vector<int> ranks = wait.members;
  std::erase_if(ranks, [&](int rank) { return !statuses_.contains(rank); });
  for (const auto& [rank, status] : statuses_) {
    if (wait.members.empty() && status.find(wait.group) != nullptr) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

const std::vector<int>& WaitGraph::missing(const Wait& wait) const {
  const auto [entry, is_new] =
      missing_.try_emplace({wait.group, wait.number, wait.is_on_device, wait.members});
  std::vector<int>& ranks = entry->second;
  if (!is_new) {
    return ranks;
  }
  ranks = members(wait);
  const bool lacks_members = wait.members.empty() && std::ssize(ranks) < wait.size;
  std::erase_if(ranks, [&](int rank) { return has_arrived(statuses_.at(rank), wait); });
  if (ranks.empty() && lacks_members) {
    for (const auto& [rank, status] : statuses_) {
      if (status.presence == Presence::Silent) {
        ranks.push_back(rank);
      }
    }
  }
  return ranks;
}

// Whether `peer` has posted the other end of a message, or may have.
bool WaitGraph::may_match(int rank, const Wait& wait, int peer) const {
  const GroupStatus* own = statuses_.at(rank).find(wait.group);
  const GroupStatus* other = statuses_.at(peer).find(wait.group);
  if (own == nullptr || other == nullptr) {
    return statuses_.at(peer).presence != Presence::Silent;
  }
  const bool is_send = wait.kind == Wait::Kind::Send;
  // One end of a message finishes before the other, which may take long to hear of that.
  const bool is_under_way =
      is_send ? traffic_with(*other, rank).recvs_matched != traffic_with(*own, peer).sends_finished
              : std::ranges::none_of(own->messages, [&](const GroupStatus::Message& message) {
                  return message.number == wait.number && !message.is_matched;
                });
  return is_under_way || !other->lists_all_messages ||
         std::ranges::any_of(other->messages, [&](const GroupStatus::Message& message) {
           return message.is_send != is_send && message.tag == wait.tag &&
                  (message.peer == rank || message.peer == Call::kAnyPeer);
         });
}

std::vector<int> WaitGraph::awaited(int rank, const Wait& wait) const {
  if (!wait.is_message()) {
    return missing(wait);
  }
  std::vector<int> peers = is_from_any_rank(wait) ? members(wait) : std::vector{wait.peer};
  if (std::ranges::any_of(peers, [&](int peer) {
        return !statuses_.contains(peer) || may_match(rank, wait, peer);
      })) {
    return {};
  }
  if (peers.size() > 1) {
    std::erase(peers, rank);
  }
  return peers;
}

std::vector<const Wait*> WaitGraph::waits_holding_up(int rank) const {
  std::vector<const Wait*> waits;
  for (const Wait& wait : statuses_.at(rank).waits) {
    if (wait.holds_up_rank && wait.seconds >= shortest_.count()) {
      waits.push_back(&wait);
    }
  }
  return waits;
}

std::vector<int> WaitGraph::awaited(int rank) const {
  std::vector<int> ranks;
  for (const Wait* wait : waits_holding_up(rank)) {
    std::ranges::copy(awaited(rank, *wait), std::back_inserter(ranks));
  }
  return sorted_unique(ranks);
}

WaitGraph::Chain WaitGraph::follow(const std::vector<int>& ranks) const {
  Chain chain{{}, {}, {ranks.begin(), ranks.end()}};
  std::map<int, Edge> reached_by;
  for (std::deque<int> next(chain.ranks.begin(), chain.ranks.end()); !next.empty();
       next.pop_front()) {
    const int rank = next.front();
    bool is_end = true;
    for (const Wait* wait : waits_holding_up(rank)) {
      for (const int target : awaited(rank, *wait)) {
        is_end = false;
        if (chain.ranks.insert(target).second) {
          reached_by[target] = {rank, wait, target};
          next.push_back(target);
        }
      }
    }
    if (is_end) {
      chain.ends.push_back(rank);
    }
  }
  for (int rank = chain.ends.empty() ? -1 : chain.ends.back(); reached_by.contains(rank);
       rank = reached_by[rank].rank) {
    chain.path.push_back(reached_by[rank]);
  }
  std::ranges::reverse(chain.path);
  std::ranges::sort(chain.ends);
  return chain;
}

// An edge to one of `ranks`, if the wait cannot end before one of them acts.
std::optional<WaitGraph::Edge> WaitGraph::edge_into(const std::set<int>& ranks, int rank,
                                                    const Wait& wait) const {
  const std::vector<int> targets = awaited(rank, wait);
  const auto is_inside = [&](int target) { return ranks.contains(target); };
  const auto found = std::ranges::find_if(targets, is_inside);
  if (found == targets.end() ||
      (is_from_any_rank(wait) &&
       (std::ssize(targets) + 1 < wait.size || !std::ranges::all_of(targets, is_inside)))) {
    return std::nullopt;
  }
  return Edge{rank, &wait, *found};
}

std::vector<WaitGraph::Deadlock> WaitGraph::certain_deadlocks() const {
  return reduce([&](const std::set<int>& ranks, int rank) {
    const RankStatus& status = statuses_.at(rank);
    std::optional<Edge> shown;
    for (const Wait& wait : status.waits) {
      if (status.is_blocked && wait.id != 0) {
        const auto edge = edge_into(ranks, rank, wait);
        if (!edge || wait.seconds < shortest_.count()) {
          return std::optional<Edge>();
        }
        shown = !shown || wait.is_on_main_thread ? edge : shown;
      }
    }
    return shown;
  });
}

std::vector<WaitGraph::Deadlock> WaitGraph::possible_deadlocks() const {
  return reduce([&](const std::set<int>& ranks, int rank) {
    std::optional<Edge> edge;
    for (const Wait* wait : waits_holding_up(rank)) {
      edge = edge ? edge : edge_into(ranks, rank, *wait);
    }
    return edge;
  });
}

std::vector<WaitGraph::Deadlock> WaitGraph::reduce(
    const std::function<std::optional<Edge>(const std::set<int>&, int)>& edge_of) const {
  std::set<int> stuck;
  for (const auto& [rank, status] : statuses_) {
    stuck.insert(rank);
  }
  std::map<int, Edge> edges;
  for (bool has_dropped = true; std::exchange(has_dropped, false);) {
    for (const int rank : std::vector(stuck.begin(), stuck.end())) {
      if (const auto edge = edge_of(stuck, rank)) {
        edges[rank] = *edge;
      } else {
        stuck.erase(rank);
        has_dropped = true;
      }
    }
  }
  // Each rank now has one edge, so every walk ends in a cycle.
  std::vector<Deadlock> deadlocks;
  std::map<int, std::size_t> deadlock_of;
  for (int rank : stuck) {
    std::vector<int> walk;
    for (; deadlock_of.try_emplace(rank, deadlocks.size()).second; rank = edges[rank].target) {
      walk.push_back(rank);
    }
    const std::size_t index = deadlock_of[rank];
    if (index == deadlocks.size()) {
      Path& cycle = deadlocks.emplace_back().cycle;
      for (auto next = std::ranges::find(walk, rank); next != walk.end(); ++next) {
        cycle.push_back(edges[*next]);
      }
      std::ranges::rotate(cycle, std::ranges::min_element(cycle, {}, &Edge::rank));
    }
    for (const int walked : walk) {
      deadlock_of[walked] = index;
      deadlocks[index].ranks.push_back(walked);
    }
  }
  return deadlocks;
}

}  // namespace ucc_safe
