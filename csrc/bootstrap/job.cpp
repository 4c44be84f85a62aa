#include "bootstrap/job.h"

#include <unistd.h>

#include <numeric>

#include "common/codec.h"
#include "common/doorbell.h"
#include "common/mismatch.h"

namespace ucc_safe {
namespace {

struct PeerInfo {
  Member member;
  Key token;  // rank 0's becomes the job's token
  double peer_timeout = 0;
  std::string shared_settings;
  std::vector<DeviceEngine> device_engines;

  void fields(auto& io) { io(member, token, peer_timeout, shared_settings, device_engines); }
};

int index_of(const std::vector<int>& job_ranks, int job_rank) {
  return static_cast<int>(std::ranges::find(job_ranks, job_rank) - job_ranks.begin());
}

void compare_settings(const std::vector<PeerInfo>& all, const StoreClient& store_client) {
  std::vector<RankValue> rank_values;
  rank_values.reserve(all.size());
  for (std::size_t job_rank = 0; job_rank < all.size(); ++job_rank) {
    rank_values.push_back(
        {store_client.group_info().ranks[job_rank], all[job_rank].shared_settings});
  }
  if (std::ranges::any_of(rank_values,
                          [&](const RankValue& s) { return s.text != rank_values[0].text; })) {
    throw Error(describe_mismatch(
        Failure::Kind::Bootstrap,
        store_client.failure({}, "ranks disagree on their settings").message, rank_values));
  }
}

}  // namespace

std::string Job::JoinRequest::payload() const {
  std::vector<std::string> shared;
  for (const Settings::Row& row : settings_.rows) {
    if (row.must_match) {
      shared.push_back(row.name + "=" + row.value);
    }
  }
  return encode(PeerInfo{{this_host(), getpid(), listener_.port(), settings_.interface},
                         {random_word(), random_word()},
                         settings_.peer_timeout.count(),
                         join(shared, " "),
                         device_engines_});
}

Job::Job(JoinRequest join_request, Rendezvous& rendezvous,
         std::function<std::string()> python_stacks)
    : settings_(std::move(join_request.settings_)),
      id_(rendezvous.nonce()),
      self_(rendezvous.group_info().rank),
      world_(rendezvous.group_info().size()) {
  std::iota(world_.begin(), world_.end(), 0);
  std::vector<PeerInfo> all;
  FailureDetector::Timing timing{settings_.peer_timeout, kForever};
  for (const std::string& payload : rendezvous.first_payloads()) {
    all.push_back(decode<PeerInfo>(payload));
    members_.push_back(all.back().member);
    device_engines_.push_back(all.back().device_engines);
    timing.shortest_peer_timeout =
        std::min(timing.shortest_peer_timeout, Seconds(all.back().peer_timeout));
  }
  compare_settings(all, rendezvous.store_client());

  const Credentials credentials{all[0].token, self_, rendezvous.group_info().size()};
  view_ = std::make_unique<MembershipView>(
      std::move(join_request.listener_), credentials, timing,
      MembershipView::Hooks{[] { Doorbell::own().ring(); }, std::move(python_stacks)});
  interfaces_ = choose_network(rendezvous, credentials, members_);
  log(Level::Info, cat("using interface ", interface().name, " (", interface().address, ")"));

  std::vector<Endpoint> endpoints;
  endpoints.reserve(members_.size());
  for (std::size_t job_rank = 0; job_rank < members_.size(); ++job_rank) {
    endpoints.push_back({interfaces_[job_rank].address, members_[job_rank].port});
  }
  view_->detector().connect(std::move(endpoints));
}

std::vector<int> Job::world() const {
  const std::scoped_lock lock(mutex_);
  return world_;
}

void Job::set_world(std::vector<int> job_ranks) {
  const std::scoped_lock lock(mutex_);
  world_ = std::move(job_ranks);
}

std::string Job::name(int job_rank, int global_rank) const {
  return cat("rank ", global_rank, " (", members_[job_rank].host.name, ", pid ",
             members_[job_rank].pid, ")");
}

Failure Job::loss(int job_rank, int global_rank, const PeerState& peer_state, bool first) const {
  std::string what;
  if (peer_state.kind == PeerState::Kind::Failed) {
    what = cat(first ? "failed first with\n" : "failed with\n", indent(peer_state.detail, 2));
  } else if (job_rank == self_) {
    what = "is this process, which the others have given up and excluded";
    what += peer_state.kind == PeerState::Kind::Unreachable
                ? cat(" after ", peer_state.detail, " of silence")
                : "";
  } else if (peer_state.kind == PeerState::Kind::Unreachable) {
    what = cat("has been silent for ", peer_state.detail, " (frozen, or cut off)");
  } else if (peer_state.kind == PeerState::Kind::Died) {
    what = "died without a word (killed, or out of memory)";
  } else {
    return leave_failure(job_rank, global_rank);
  }
  return {Failure::Kind::Peer, {global_rank}, cat(name(job_rank, global_rank), " ", what)};
}

// Takes the reason from the rank's leave notice for the default group.
Failure Job::leave_failure(int job_rank, int global_rank) const {
  Failure failure{
      Failure::Kind::Peer, {global_rank}, cat(name(job_rank, global_rank), " left the job")};
  const auto leave_notices = view_->leave_notices(world_group_);
  const auto found = leave_notices.find(job_rank);
  if (found == leave_notices.end()) {
    return failure;
  }
  const Failure& reason = found->second.value.failure;
  if (!found->second.value.failed) {
    failure.message += reason.message;
  } else if (reason.kind != Failure::Kind::Peer || !first_loss()) {
    // A peer failure that first_loss() already reports is not repeated.
    failure = {
        reason.kind, reason.ranks,
        cat(failure.message, " after the default group failed:\n", indent(reason.message, 2))};
  }
  return failure;
}

std::optional<Failure> Job::first_loss() const { return earliest_loss(false); }

std::optional<Failure> Job::earliest_loss(bool among_left) const {
  const std::vector<int> job_ranks = world();
  auto peer_states = view_->peer_states();
  std::erase_if(peer_states, [&](const auto& entry) {
    return !contains(job_ranks, entry.first) ||
           (entry.second.value.kind == PeerState::Kind::Left) != among_left;
  });
  if (peer_states.empty()) {
    return std::nullopt;
  }
  const auto& [job_rank, peer_state] = *std::ranges::min_element(
      peer_states, {}, [](const auto& entry) { return entry.second.order; });
  return loss(job_rank, index_of(job_ranks, job_rank), peer_state.value, true);
}

Failure Job::begin_shrink() const {
  const int rank = index_of(world(), self_);
  const std::optional<Failure> lost = first_loss();
  Failure cause =
      (lost ? lost : earliest_loss(true))
          .value_or(Failure{Failure::Kind::Aborted,
                            {rank},
                            cat("rank ", rank, " aborted the group, to shrink the job")});
  view_->announce_shrink(world_group_, cause);
  return cause;
}

void Job::remember(const std::string& engine, Refusal refusal) {
  const std::scoped_lock lock(mutex_);
  refusals_[engine] = std::move(refusal);
}

std::optional<std::string> Job::recall(const std::string& engine,
                                       const std::vector<int>& job_ranks) const {
  const std::scoped_lock lock(mutex_);
  const auto found = refusals_.find(engine);
  if (found != refusals_.end() &&
      std::ranges::find_first_of(job_ranks, found->second.job_ranks) != job_ranks.end()) {
    return found->second.reason;
  }
  return std::nullopt;
}

bool Job::is_first_warning(const std::string& warning) {
  const std::scoped_lock lock(mutex_);
  if (contains(warnings_, warning)) {
    return false;
  }
  warnings_.push_back(warning);
  return true;
}

}  // namespace ucc_safe
