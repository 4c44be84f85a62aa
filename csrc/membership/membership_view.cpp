#include "membership/membership_view.h"

#include "common/codec.h"
#include "common/failure_listener.h"
#include "common/log.h"

namespace ucc_safe {
namespace {

constexpr std::size_t kMaxText = 32 * kKiB;

struct ShrinkAnswer {
  std::uint64_t survivors = 0;  // a digest
  bool backs = false;
  void fields(auto& io) { io(survivors, backs); }
};

}  // namespace

struct MembershipView::Notice {
  enum class Kind : std::uint8_t {
    LeaveNotice,
    Closing,
    Letter,
    Shrink,
    ShrinkProposal,
    ShrinkAnswer,
    StoreAddress,
    Last = StoreAddress
  };

  static std::string of(Kind kind, GroupId group, const auto& body) {
    return encode(Notice{kind, group, encode(body)});
  }

  Kind kind = Kind::LeaveNotice;
  GroupId group = 0;
  std::string body;

  void fields(auto& io) { io(kind, group, body); }
};

MembershipView::MembershipView(Listener listener, const Credentials& credentials,
                               FailureDetector::Timing timing, Hooks hooks)
    : self_(credentials.job_rank), hooks_(std::move(hooks)) {
  detector_ = std::make_unique<FailureDetector>(std::move(listener), credentials, timing,
                                                static_cast<Observer&>(*this));
}

MembershipView::~MembershipView() { detector_.reset(); }

std::map<int, MembershipView::Ordered<PeerState>> MembershipView::peer_states() const {
  const std::scoped_lock lock(mutex_);
  return peer_states_;
}

void MembershipView::add_group(GroupId group) {
  const std::scoped_lock lock(mutex_);
  groups_.try_emplace(group);
}

void MembershipView::remove_group(GroupId group) {
  const std::scoped_lock lock(mutex_);
  groups_.erase(group);
}

void MembershipView::announce_leave(GroupId group, const LeaveNotice& leave_notice) {
  LeaveNotice bounded = leave_notice;
  // Every rank repeats a peer failure whose full text all have from the detector, so keep it short.
  const bool is_echo = leave_notice.failed && leave_notice.failure.kind == Failure::Kind::Peer;
  bounded.failure.message = clip(leave_notice.failure.message, is_echo ? kKiB : kMaxText);
  detector_->publish(Notice::of(Notice::Kind::LeaveNotice, group, bounded));
}

std::map<int, MembershipView::Ordered<LeaveNotice>> MembershipView::leave_notices(
    GroupId group) const {
  const std::scoped_lock lock(mutex_);
  const auto state = groups_.find(group);
  return state == groups_.end() ? std::map<int, Ordered<LeaveNotice>>()
                                : state->second.leave_notices;
}

void MembershipView::announce_closing(GroupId group, std::uint64_t calls) {
  detector_->publish(Notice::of(Notice::Kind::Closing, group, calls));
}

std::optional<std::uint64_t> MembershipView::calls_at_closing(GroupId group, int job_rank) const {
  const std::scoped_lock lock(mutex_);
  const auto& closing = groups_.at(group).calls_at_closing;
  return closing.contains(job_rank) ? std::optional(closing.at(job_rank)) : std::nullopt;
}

void MembershipView::subscribe(const void* owner, LetterHandler handler) {
  const std::scoped_lock lock(mutex_);
  subscribers_[owner] = std::move(handler);
}

void MembershipView::unsubscribe(const void* owner) {
  const std::scoped_lock lock(mutex_);
  subscribers_.erase(owner);
}

void MembershipView::send_letter(int job_rank, const std::string& letter) {
  detector_->send(job_rank, Notice::of(Notice::Kind::Letter, 0, letter));
}

void MembershipView::publish_letter(const std::string& letter) {
  detector_->publish(Notice::of(Notice::Kind::Letter, 0, letter));
}

void MembershipView::send_with_heartbeats(const std::string& letter) {
  detector_->set_heartbeat(Notice::of(Notice::Kind::Letter, 0, letter));
}

void MembershipView::announce_shrink(GroupId world, const Failure& cause) {
  if (!shrink_of(world)) {
    detector_->publish(Notice::of(Notice::Kind::Shrink, world, cause));
  }
}

std::optional<Failure> MembershipView::shrink_of(GroupId world) const {
  const std::scoped_lock lock(mutex_);
  const auto found = shrinks_.find(world);
  return found == shrinks_.end() ? std::nullopt : std::optional(found->second);
}

// A rank takes part in one shrink at a time, so two that share a rank cannot both succeed.
bool MembershipView::back_shrink(GroupId group, const std::vector<int>& survivors) {
  const std::scoped_lock lock(mutex_);
  std::vector<int>& backed = shrink_votes_[group].backed;
  if (!backed.empty() && std::ranges::find_first_of(backed, survivors) == backed.end()) {
    return false;
  }
  backed = survivors;
  return true;
}

bool MembershipView::has_backed_others(GroupId group) const {
  const std::scoped_lock lock(mutex_);
  const auto vote = shrink_votes_.find(group);
  return vote != shrink_votes_.end() && !vote->second.backed.empty() &&
         !contains(vote->second.backed, self_);
}

void MembershipView::propose_shrink(GroupId group, const std::vector<int>& survivors) {
  detector_->publish(Notice::of(Notice::Kind::ShrinkProposal, group, survivors));
}

void MembershipView::answer_shrink(GroupId group, const std::vector<int>& survivors) {
  const ShrinkAnswer answer{checksum(encode(survivors)), back_shrink(group, survivors)};
  const std::scoped_lock lock(mutex_);
  if (shrink_votes_[group].answers[answer.survivors].try_emplace(self_, answer.backs).second) {
    detector_->publish(Notice::of(Notice::Kind::ShrinkAnswer, group, answer));
  }
}

std::map<int, bool> MembershipView::shrink_answers(GroupId group,
                                                   const std::vector<int>& survivors) const {
  const std::scoped_lock lock(mutex_);
  const auto& answers = shrink_votes_.at(group).answers;
  const auto found = answers.find(checksum(encode(survivors)));
  return found == answers.end() ? std::map<int, bool>() : found->second;
}

void MembershipView::announce_store(const StoreAddress& proposal) {
  detector_->publish(Notice::of(Notice::Kind::StoreAddress, 0, proposal));
}

std::optional<StoreAddress> MembershipView::store_of(int job_rank) const {
  const std::scoped_lock lock(mutex_);
  const auto found = proposals_.find(job_rank);
  return found == proposals_.end() ? std::nullopt : std::optional(found->second);
}

void MembershipView::on_peer_state(int job_rank, const PeerState& peer_state) {
  {
    const std::scoped_lock lock(mutex_);
    // A more specific state replaces the value, but keeps the original order.
    peer_states_.try_emplace(job_rank, Ordered<PeerState>{{}, ++version_});
    peer_states_[job_rank].value = peer_state;
  }
  hooks_.on_change();
  if (peer_state.kind != PeerState::Kind::Left) {
    notify_failure();
  }
}

void MembershipView::on_notice(int sender, std::string_view body) try {
  const auto notice = decode<Notice>(body);
  if (notice.kind == Notice::Kind::ShrinkProposal) {
    return answer_shrink(notice.group, decode<std::vector<int>>(notice.body));
  }
  const std::scoped_lock lock(mutex_);
  if (notice.kind == Notice::Kind::Letter) {
    for (const auto& [owner, handler] : subscribers_) {
      handler(sender, decode<std::string>(notice.body));
    }
  } else if (notice.kind == Notice::Kind::StoreAddress) {
    proposals_[sender] = decode<StoreAddress>(notice.body);
  } else if (notice.kind == Notice::Kind::Shrink) {
    shrinks_.try_emplace(notice.group, decode<Failure>(notice.body));
  } else if (notice.kind == Notice::Kind::ShrinkAnswer) {
    const auto answer = decode<ShrinkAnswer>(notice.body);
    shrink_votes_[notice.group].answers[answer.survivors][sender] = answer.backs;
  } else if (const auto found = groups_.find(notice.group); found != groups_.end()) {
    on_group_notice(sender, notice, found->second);
  }
} catch (const std::exception& error) {
  log(Level::Debug, cat("dropped a notice of member ", sender, ": ", error.what()));
}

void MembershipView::on_group_notice(int sender, const Notice& notice, GroupState& state) {
  if (notice.kind == Notice::Kind::LeaveNotice) {
    const auto leave_notice = decode<LeaveNotice>(notice.body);
    // The first notice stands; a later one can only add that the group was destroyed.
    state.leave_notices.try_emplace(sender, Ordered<LeaveNotice>{leave_notice, ++version_});
    state.leave_notices[sender].value.closed |= leave_notice.closed;
    hooks_.on_change();
    if (leave_notice.failed) {
      notify_failure();
    }
  } else if (notice.kind == Notice::Kind::Closing) {
    state.calls_at_closing[sender] = decode<std::uint64_t>(notice.body);
  }
}

}  // namespace ucc_safe
