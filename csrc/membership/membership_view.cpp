#include "membership/membership_view.h"

#include "common/doorbell.h"
#include "common/failure_listener.h"
#include "common/log.h"
#include "common/text.h"

namespace ucc_safe {
namespace {

struct Announcement {
  std::uint64_t subject = 0;
  Notice notice;
  void fields(auto& io) { io(subject, notice); }
};

bool ends_with_group(const Notice& notice) {
  return std::holds_alternative<LeaveNotice>(notice) ||
         std::holds_alternative<ClosingNotice>(notice);
}

}  // namespace

MembershipView::MembershipView(Listener listener, const Credentials& credentials,
                               FailureDetector::Timing timing)
    : self_(credentials.job_rank),
      detector_(std::move(listener), credentials, timing, [this](const Frame& frame) {
        frame.kind == Frame::Kind::PeerState
            ? on_peer_state(frame.job_rank, decode<PeerState>(frame.body))
            : on_notice(frame.job_rank, frame.body);
      }) {}

ByRank<PeerState> MembershipView::peer_states() const {
  const std::scoped_lock lock(mutex_);
  return peer_states_;
}

void MembershipView::announce(std::uint64_t subject, const Notice& notice) {
  detector_.publish(encode(Announcement{subject, notice}));
}

ByRank<Notice> MembershipView::stored(Topic topic) const {
  const std::scoped_lock lock(mutex_);
  return value_at(notices_, topic).value_or(ByRank<Notice>());
}

void MembershipView::add_group(GroupId group) {
  const std::scoped_lock lock(mutex_);
  groups_.insert(group);
}

void MembershipView::remove_group(GroupId group) {
  const std::scoped_lock lock(mutex_);
  groups_.erase(group);
  notices_.erase({group, Notice(LeaveNotice()).index()});
  notices_.erase({group, Notice(ClosingNotice()).index()});
}

void MembershipView::subscribe(const void* owner, MessageHandler handler) {
  const std::scoped_lock lock(mutex_);
  subscribers_[owner] = std::move(handler);
}

void MembershipView::unsubscribe(const void* owner) {
  const std::scoped_lock lock(mutex_);
  subscribers_.erase(owner);
}

void MembershipView::send(int job_rank, const std::string& message) {
  detector_.send(job_rank, encode(Announcement{0, message}));
}

void MembershipView::send_with_heartbeats(const std::string& message) {
  detector_.set_heartbeat(encode(Announcement{0, message}));
}

// A rank takes part in one shrink at a time, so two that share a rank cannot both succeed.
bool MembershipView::back_shrink(const ShrinkProposal& proposal) {
  const std::scoped_lock lock(mutex_);
  std::vector<int>& backed = backed_survivors_[proposal.group];
  if (!backed.empty() && std::ranges::find_first_of(backed, proposal.survivors) == backed.end()) {
    return false;
  }
  backed = proposal.survivors;
  return true;
}

bool MembershipView::has_backed_others(GroupId group) const {
  const std::scoped_lock lock(mutex_);
  const auto backed = value_at(backed_survivors_, group);
  return backed && !contains(*backed, self_);
}

void MembershipView::on_peer_state(int job_rank, const PeerState& peer_state) {
  {
    const std::scoped_lock lock(mutex_);
    // A more specific state replaces the value, but keeps the original order.
    peer_states_.try_emplace(job_rank, Ordered<PeerState>{{}, ++version_});
    peer_states_[job_rank].value = peer_state;
  }
  Doorbell::own().ring();
  if (peer_state.kind != PeerState::Kind::Left) {
    notify_failure();
  }
}

void MembershipView::on_notice(int sender, std::string_view body) try {
  const auto [subject, notice] = decode<Announcement>(body);
  if (const auto* proposal = std::get_if<ShrinkProposal>(&notice)) {
    if (const bool backs = back_shrink(*proposal); answered_.insert(proposal->id()).second) {
      announce(proposal->id(), ShrinkAnswer{backs});
    }
  } else if (const auto* message = std::get_if<std::string>(&notice)) {
    const std::scoped_lock lock(mutex_);
    for (const auto& [owner, handler] : subscribers_) {
      handler(sender, *message);
    }
  } else {
    store(sender, subject, notice);
  }
} catch (const std::exception& error) {
  log(Level::Debug, cat("dropped a notice of job rank ", sender, ": ", error.what()));
}

void MembershipView::store(int sender, std::uint64_t subject, const Notice& notice) {
  const std::scoped_lock lock(mutex_);
  if (ends_with_group(notice) && !groups_.contains(subject)) {
    return;
  }
  ByRank<Notice>& by_rank = notices_[{subject, notice.index()}];
  Notice& kept = by_rank.try_emplace(sender, Ordered{notice, ++version_}).first->second.value;
  if (const auto* leave = std::get_if<LeaveNotice>(&notice)) {
    // The first notice stands; a later one can only add that the group was destroyed.
    std::get<LeaveNotice>(kept).closed |= leave->closed;
    if (leave->failed) {
      notify_failure();
    }
  } else {
    kept = notice;
  }
  Doorbell::own().ring();
}

}  // namespace ucc_safe
