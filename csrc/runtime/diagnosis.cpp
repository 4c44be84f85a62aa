#include "runtime/diagnosis.h"

#include "common/mismatch.h"

namespace ucc_safe {
namespace {

using Presence = RankStatus::Presence;

constexpr std::size_t kRanksDetailed = 3;
constexpr std::size_t kEdgesShown = 8;
constexpr Seconds kShortestInDeadlock = 1s;
constexpr Seconds kShortestInChain = 250ms;

std::vector<int> global_ranks(const Statuses& statuses, const std::vector<int>& ranks) {
  return sorted_unique(transformed(ranks, [&](int rank) { return statuses.at(rank).global_rank; }));
}

std::string describe_path(const Statuses& statuses, const WaitGraph::Path& path) {
  std::string text;
  for (const auto& [rank, wait, target] : window(std::span(path), 0, kEdgesShown)) {
    text += cat("\n  ", wait->is_on_device ? "the device of rank " : "rank ",
                statuses.at(rank).global_rank, " waits for rank ", statuses.at(target).global_rank,
                " in ", wait->call, ", called", wait->place);
  }
  return path.size() > kEdgesShown ? cat(text, "\n  and ", path.size() - kEdgesShown, " more")
                                   : text;
}

Failure describe_cycle(const Statuses& statuses, const WaitGraph::Path& cycle) {
  const std::vector<int> ranks = global_ranks(statuses, transformed(cycle, &WaitGraph::Edge::rank));
  return {Failure::Kind::Timeout, ranks,
          cat("deadlock: ", name_ranks(ranks),
              ranks.size() == 1 ? " waits for itself" : " wait for each other",
              describe_path(statuses, cycle))};
}

std::string describe_rank(const RankStatus& status) {
  if (status.presence != Presence::Answered) {
    return cat("\n  ", status.name, " does not answer (frozen, or cut off)");
  }
  return cat("\n  ", status.name,
             status.last_call.empty() ? " has made no call yet" : " last called ", status.last_call,
             status.stack.empty() ? "" : ", and is at\n" + indent(status.stack, 4),
             status.refusal.empty() ? "" : "\n    Its next call was refused: ", status.refusal);
}

// A rank that has waited only for a moment was late by its own fault.
WaitGraph graph_behind(const Statuses& statuses, const Wait& wait) {
  return {statuses, std::max(kShortestInChain, Seconds(wait.seconds / 10))};
}

// The ranks that take part in `wait`, other than `rank`.
std::vector<int> peers_of(const Statuses& statuses, int rank, const Wait& wait) {
  std::vector<int> peers = wait.peer == Call::kAnyPeer ? wait.members : std::vector{wait.peer};
  std::erase_if(peers, [&, is_alone = peers.size() == 1](int peer) {
    return !statuses.contains(peer) || (peer == rank && !is_alone);
  });
  return peers;
}

bool is_creation(const Wait& wait) { return wait.kind == Wait::Kind::Creation; }

const Naming* naming_of(const RankStatus& status, const Wait& wait) {
  const auto found = std::ranges::find(status.namings, wait.name, &Naming::name);
  return found == status.namings.end() ? nullptr : &*found;
}

// torch names a group by counting the calls of new_group(), so a rank that is past a name never
// comes back to it.
std::optional<Failure> find_other_members(const Statuses& statuses, int rank, const Wait& wait) {
  const Naming* own = naming_of(statuses.at(rank), wait);
  if (own == nullptr) {
    return std::nullopt;
  }
  std::vector<int> failed;
  bool is_hopeless = false;
  for (const int peer : peers_of(statuses, rank, wait)) {
    if (const Naming* other = naming_of(statuses.at(peer), wait)) {
      is_hopeless |= other->members != own->members || other->has_failed;
      if (other->has_failed) {
        failed.push_back(peer);
      }
    }
  }
  if (!is_hopeless) {
    return std::nullopt;
  }
  std::vector<RankValue> values;
  for (const auto& [other_rank, status] : statuses) {
    if (const Naming* naming = naming_of(status, wait)) {
      values.push_back({status.global_rank, "new_group of " + naming->members});
    }
  }
  const std::string headline = cat("cannot make group \"", wait.name, "\": ");
  if (!all_equal(values, &RankValue::text)) {
    return describe_mismatch(Failure::Kind::Bootstrap, headline + "ranks disagree on its members",
                             values);
  }
  failed = global_ranks(statuses, failed);
  return Failure{Failure::Kind::Bootstrap, failed,
                 cat(headline, name_ranks(failed), " had already given up on it")};
}

// Main threads that make one group under several names. No other thread would put that right.
bool is_misnamed(const WaitGraph::Path& cycle) {
  return std::ranges::all_of(cycle, [&](const WaitGraph::Edge& edge) {
    return is_creation(*edge.wait) && edge.wait->is_on_main_thread &&
           edge.wait->members == cycle[0].wait->members;
  });
}

std::vector<std::uint64_t> blocked_waits(const RankStatus& status) {
  return filtered(transformed(status.waits, &Wait::id), [](std::uint64_t id) { return id != 0; });
}

void add_possible(const Statuses& statuses, const WaitGraph::Deadlock& deadlock,
                  std::map<int, Verdict>& verdicts) {
  Verdict verdict{describe_cycle(statuses, deadlock.cycle), {}};
  if (is_misnamed(deadlock.cycle)) {
    verdict.failure.message +=
        "\n  torch gave the group different names on these ranks, since they have not all made "
        "the same calls of new_group before it.";
    for (const WaitGraph::Edge& edge : deadlock.cycle) {
      verdicts[edge.rank] = {verdict.failure, {edge.wait->id}};
    }
    return;
  }
  for (const auto& [rank, wait, target] : deadlock.cycle) {
    verdict.calls.push_back(wait->call_id());
    if (const RankStatus& status = statuses.at(rank);
        verdict.remark.empty() && !status.why_not_blocked.empty()) {
      verdict.remark = cat("\n  It is no error yet, because rank ", status.global_rank, " ",
                           status.why_not_blocked, ".");
    }
  }
  for (const int rank : deadlock.ranks) {
    verdicts[rank] = verdict;
  }
}

}  // namespace

std::vector<int> ranks_to_detail(const Statuses& statuses, int rank, const Wait& wait) {
  const WaitGraph graph = graph_behind(statuses, wait);
  std::vector<int> ranks = graph.follow(graph.awaited(rank, wait)).ends;
  if (ranks.empty() && wait.is_message()) {
    ranks = peers_of(statuses, rank, wait);
  }
  ranks.resize(std::min(ranks.size(), kRanksDetailed));
  return ranks;
}

Failure explain_wait(const Statuses& statuses, int rank, const Wait& wait) {
  const WaitGraph graph = graph_behind(statuses, wait);
  const std::vector<int> awaited = graph.awaited(rank, wait);
  WaitGraph::Chain chain = graph.follow(awaited);
  for (const WaitGraph::Deadlock& deadlock : graph.possible_deadlocks()) {
    const auto is_reached = [&](int stuck) { return chain.ranks.contains(stuck); };
    if (std::ranges::any_of(deadlock.ranks, is_reached) &&
        (chain.ends.empty() || wait.kind != Wait::Kind::Recv)) {
      return describe_cycle(statuses, deadlock.cycle);
    }
  }
  if (chain.ends.empty()) {
    chain.ends = awaited.empty() ? peers_of(statuses, rank, wait) : awaited;
  }
  Failure failure{Failure::Kind::Timeout, global_ranks(statuses, chain.ends), ""};
  if (awaited.empty() && !wait.is_message()) {
    failure.message =
        cat("all ranks made the call, but no data arrives from ", name_ranks(failure.ranks));
    return failure;
  }
  failure.message = name_ranks(failure.ranks);
  if (!chain.path.empty()) {
    chain.path.insert(chain.path.begin(), {rank, &wait, chain.path.front().rank});
    failure.message += cat(chain.ends.size() == 1 ? " is" : " are",
                           " at the end of a chain of waits", describe_path(statuses, chain.path));
  } else if (wait.is_message()) {
    failure.message += cat(wait.kind == Wait::Kind::Send ? " did not receive" : " did not send",
                           " it (tag ", wait.tag, ")");
  } else {
    const bool anyone_answered = std::ranges::any_of(
        chain.ends, [&](int end) { return statuses.at(end).presence == Presence::Answered; });
    failure.message += anyone_answered ? " did not make the call" : " did not finish the call";
  }
  for (const int end : window(std::span(chain.ends), 0, kRanksDetailed)) {
    failure.message += describe_rank(statuses.at(end));
  }
  return failure;
}

bool is_suspicious(const Statuses& statuses) {
  return std::ranges::any_of(statuses,
                             [](const auto& entry) {
                               return std::ranges::any_of(entry.second.waits, is_creation);
                             }) ||
         !WaitGraph(statuses, kShortestInDeadlock).possible_deadlocks().empty();
}

std::map<int, Verdict> find_verdicts(const Statuses& earlier, Statuses later) {
  // The ranks that have not moved were all in their state at one instant, between the surveys.
  for (auto& [rank, status] : later) {
    const auto before = earlier.find(rank);
    const bool has_moved =
        before == earlier.end() || blocked_waits(before->second) != blocked_waits(status);
    status.is_blocked &= !has_moved && before->second.calls == status.calls &&
                         before->second.groups == status.groups;
    for (Wait& wait : status.waits) {
      wait.holds_up_rank &= !has_moved;
    }
  }
  const WaitGraph graph(later, kShortestInDeadlock);
  std::map<int, Verdict> verdicts;
  for (const WaitGraph::Deadlock& deadlock : graph.certain_deadlocks()) {
    const Failure failure = describe_cycle(later, deadlock.cycle);
    for (const int rank : deadlock.ranks) {
      verdicts[rank] = {failure, blocked_waits(later.at(rank))};
    }
  }
  for (const WaitGraph::Deadlock& deadlock : graph.possible_deadlocks()) {
    if (!verdicts.contains(deadlock.cycle[0].rank) || is_misnamed(deadlock.cycle)) {
      add_possible(later, deadlock, verdicts);
    }
  }
  for (const auto& [rank, status] : later) {
    for (const Wait& wait : status.waits) {
      if (auto failure = is_creation(wait) ? find_other_members(later, rank, wait) : std::nullopt) {
        verdicts[rank] = {*std::move(failure), {wait.id}};
      }
    }
  }
  return verdicts;
}

}  // namespace ucc_safe
