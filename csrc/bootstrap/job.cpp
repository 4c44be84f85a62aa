#include "bootstrap/job.h"

#include <unistd.h>

#include "common/codec.h"

namespace ucc_safe {
namespace {

struct PeerInfo {
  ProcessInfo member;
  Key token;  // rank 0's becomes the token of a job on one host
  double peer_timeout = 0;
  std::string shared_settings;
  std::vector<DeviceEngine> device_engines;

  void fields(auto& io) { io(member, token, peer_timeout, shared_settings, device_engines); }
};

// All of a host's addresses, since its routes decide which one a connection comes from.
void admit_hosts(const std::vector<ProcessInfo>& members, std::vector<Subnet> subnets) {
  for (const ProcessInfo& member : members) {
    for (const Interface& interface : member.host.interfaces) {
      if (const auto subnet = Subnet::parse(interface.address)) {
        subnets.push_back(*subnet);
      }
    }
  }
  admit(subnets);
}

}  // namespace

std::string Job::JoinRequest::payload() const {
  std::vector<std::string> shared;
  for (const Settings::Row& row : settings.rows) {
    if (row.must_match) {
      shared.push_back(row.name + "=" + row.value);
    }
  }
  return encode(PeerInfo{{this_host(), getpid(), listener.port(), settings.interface},
                         {random_word(), random_word()},
                         settings.peer_timeout.count(),
                         join(shared, " "),
                         device_engines});
}

Job::Job(JoinRequest join_request, Rendezvous& rendezvous)
    : settings_(std::move(join_request.settings)),
      id_(rendezvous.nonce()),
      self_(rendezvous.group_info().rank),
      world_(indices(rendezvous.group_info().size())) {
  std::vector<PeerInfo> peers;
  rendezvous.read_first_payloads([&](const std::vector<std::string>& payloads) {
    peers = transformed(payloads, decode<PeerInfo>);
    members_ = transformed(peers, &PeerInfo::member);
    spans_hosts_ = is_on_several_hosts(members_);
    admit_hosts(members_, settings_.admitted);
    rendezvous.set_relay_address(spans_hosts_ ? "" : kLoopback);
  });
  device_engines_ = transformed(peers, &PeerInfo::device_engines);
  const auto shared_settings = transformed(world_, [&](int rank) {
    return RankValue{rendezvous.group_info().ranks[rank], peers[rank].shared_settings};
  });
  if (const auto failure = rendezvous.store_client().mismatch("their settings", shared_settings)) {
    throw Error(*failure);
  }

  Network network =
      choose_network(rendezvous, members_, std::move(join_request.listener), peers[0].token);
  interfaces_ = std::move(network.interfaces);
  rendezvous.set_relay_address(own_address());
  log(Level::Info, cat("using interface ", interface().name, " (", interface().address, ")"));

  const FailureDetector::Timing timing{
      settings_.peer_timeout,
      Seconds(std::ranges::min(transformed(peers, &PeerInfo::peer_timeout)))};
  view_ = std::make_unique<MembershipView>(
      std::move(network.listener),
      Credentials{network.token, self_, rendezvous.group_info().size()}, timing);
  view_->detector().connect(std::move(network.endpoints), [this](int job_rank) {
    const Host& own = members_[self_].host;
    const ProcessInfo& peer = members_[job_rank];
    return peer.host.id == own.id && peer.host.process_namespace == own.process_namespace &&
           has_exited(peer.pid);
  });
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
    what += peer_state.kind == PeerState::Kind::Unreachable && !peer_state.detail.empty()
                ? cat(" after ", peer_state.detail, " of silence")
                : "";
  } else if (peer_state.kind == PeerState::Kind::Unreachable) {
    what = peer_state.detail.empty()
               ? "refuses connections (dead, or cut off by a firewall)"
               : cat("has been silent for ", peer_state.detail, " (frozen, or cut off)");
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
  const auto notice = value_at(view_->notices<LeaveNotice>(world_group_), job_rank);
  if (!notice) {
    return failure;
  }
  const Failure& reason = notice->value.failure;
  if (!notice->value.failed) {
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
  const auto& [job_rank, peer_state] = earliest(peer_states);
  return loss(job_rank, index_of(job_ranks, job_rank), peer_state.value, true);
}

Failure Job::begin_shrink(const std::string& remark) const {
  const int rank = global_rank(self_);
  const std::optional<Failure> lost = first_loss();
  Failure cause =
      (lost ? lost : earliest_loss(true))
          .value_or(Failure{Failure::Kind::Aborted,
                            {rank},
                            cat("rank ", rank, " aborted the group, to shrink the job", remark)});
  if (!shrink_cause()) {
    view_->announce(world_group_, ShrinkNotice{cause});
  }
  return cause;
}

std::optional<Failure> Job::shrink_cause() const {
  const auto notices = view_->notices<ShrinkNotice>(world_group_);
  return notices.empty() ? std::nullopt : std::optional(earliest(notices).second.value.cause);
}

void Job::cache_refusal(const std::string& engine, Refusal refusal) {
  const std::scoped_lock lock(mutex_);
  refusals_[engine] = std::move(refusal);
}

std::optional<std::string> Job::cached_refusal(const std::string& engine,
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
  return warnings_.insert(warning).second;
}

}  // namespace ucc_safe
