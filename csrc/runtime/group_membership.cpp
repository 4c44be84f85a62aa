#include "runtime/group_membership.h"

namespace ucc_safe {
namespace {

template <typename Value>
const Value* find_in(const std::map<int, Value>& map, int key) {
  const auto found = map.find(key);
  return found == map.end() ? nullptr : &found->second;
}

// Once this rank has the group, another rank's failure to create it counts as a lost peer.
std::optional<Failure> after_start(std::optional<Failure> failure) {
  if (failure && failure->kind == Failure::Kind::Bootstrap) {
    failure->kind = Failure::Kind::Peer;
  }
  return failure;
}

}  // namespace

std::string name_call(CallKind kind, std::uint64_t number, const GroupInfo& group_info) {
  return cat(call_name(kind), is_message(kind) ? " (message " : " (call ", number, ") of group \"",
             group_info.name, "\"");
}

GroupMembership::GroupMembership(std::shared_ptr<Job> job, GroupId group, GroupInfo group_info,
                                 std::vector<int> job_ranks, Seconds setup_timeout)
    : job_(std::move(job)),
      monitor_(Monitor::of(job_)),
      group_(group),
      group_info_(std::move(group_info)),
      job_ranks_(std::move(job_ranks)),
      setup_timeout_(setup_timeout) {
  job_->view().add_group(group_);
}

GroupMembership::~GroupMembership() { job_->view().remove_group(group_); }

void GroupMembership::announce_leave(LeaveNotice leave_notice) {
  // Every rank repeats a peer failure whose full text all have from the detector, so keep it short.
  Failure& failure = leave_notice.failure;
  const bool is_echo = leave_notice.failed && failure.kind == Failure::Kind::Peer;
  failure.message = clip(failure.message, is_echo ? kKiB : 32 * kKiB);
  job_->view().announce(group_, leave_notice);
}

const std::vector<GroupMembership::PeerLoss>& GroupMembership::losses() {
  const MembershipView& view = job_->view();
  if (const std::uint64_t version = view.version(); std::exchange(version_, version) == version) {
    return losses_;
  }
  const auto peer_states = view.peer_states();
  const auto leave_notices = view.notices<LeaveNotice>(group_);
  // Ignore losses from before the last shrink.
  std::uint64_t first_loss = UINT64_MAX;
  for (const int job_rank : job_->world()) {
    if (const auto* peer_state = find_in(peer_states, job_rank);
        peer_state != nullptr && peer_state->value.kind != PeerState::Kind::Left) {
      first_loss = std::min(first_loss, peer_state->order);
    }
  }
  losses_.clear();
  for (int rank = 0; rank < group_info_.size(); ++rank) {
    const auto* peer_state = find_in(peer_states, job_ranks_[rank]);
    const auto* leave_notice = find_in(leave_notices, job_ranks_[rank]);
    if (peer_state != nullptr || leave_notice != nullptr) {
      losses_.push_back(assess(rank, peer_state, leave_notice,
                               peer_state != nullptr && peer_state->order == first_loss));
    }
  }
  std::ranges::sort(losses_, {},
                    [](const PeerLoss& one) { return std::pair(!one.is_root_cause, one.order); });
  return losses_;
}

GroupMembership::PeerLoss GroupMembership::assess(int rank, const Ordered<PeerState>* peer_state,
                                                  const Ordered<LeaveNotice>* leave_notice,
                                                  bool first) const {
  PeerLoss peer_loss;
  peer_loss.rank = rank;
  const PeerState::Kind end =
      peer_state != nullptr ? peer_state->value.kind : PeerState::Kind::Present;
  if (peer_state != nullptr) {
    peer_loss.kind = end == PeerState::Kind::Left ? PeerLoss::Kind::Left
                     : end == PeerState::Kind::Died && rank != group_info_.rank
                         ? PeerLoss::Kind::Died
                         : PeerLoss::Kind::Broken;
    peer_loss.order = peer_state->order;
    peer_loss.cause =
        job_->loss(job_ranks_[rank], group_info_.ranks[rank], peer_state->value, first);
    peer_loss.is_root_cause =
        end != PeerState::Kind::Left || peer_loss.cause.kind != Failure::Kind::Peer;
  }
  if (leave_notice == nullptr ||
      (end == PeerState::Kind::Failed && peer_state->order < leave_notice->order)) {
    return peer_loss;
  }
  // The rank left the group, so its later state matters only if it explains why.
  const LeaveNotice& notice = leave_notice->value;
  peer_loss.order = leave_notice->order;
  peer_loss.calls = notice.calls;
  if (notice.failed) {
    peer_loss.kind = PeerLoss::Kind::Broken;
    peer_loss.is_root_cause = true;
    peer_loss.cause = notice.failure;
  } else {
    peer_loss.kind = PeerLoss::Kind::Left;
    peer_loss.is_root_cause = end == PeerState::Kind::Failed || !notice.failure.message.empty();
    if (end != PeerState::Kind::Failed) {
      peer_loss.cause = {
          Failure::Kind::Peer,
          {group_info_.ranks[rank]},
          cat(name(rank), " left the group after call ", notice.calls, notice.failure.message)};
    }
  }
  return peer_loss;
}

std::optional<Failure> GroupMembership::blame(const std::function<bool(const PeerLoss&)>& matters) {
  std::optional<Failure> failure;
  const PeerLoss* first = nullptr;
  std::vector<int> others;
  for (const PeerLoss& peer_loss : losses()) {
    if (first == nullptr && matters(peer_loss)) {
      first = &peer_loss;
      failure = peer_loss.cause;
    } else if (first != nullptr && matters(peer_loss) && peer_loss.kind == first->kind &&
               peer_loss.kind != PeerLoss::Kind::Broken &&
               peer_loss.is_root_cause == first->is_root_cause &&
               !contains(first->cause.ranks, group_info_.ranks[peer_loss.rank])) {
      others.push_back(group_info_.ranks[peer_loss.rank]);
    }
  }
  if (failure && failure->kind == Failure::Kind::Peer && !others.empty()) {
    failure->message += cat("\n  So did ", name_ranks(others), ".");
    failure->ranks.insert(failure->ranks.end(), others.begin(), others.end());
    std::ranges::sort(failure->ranks);
  }
  return failure;
}

bool GroupMembership::is_blocked_by_closing(const Call& call) {
  const auto closing = job_->view().notices<ClosingNotice>(group_);
  const auto is_done = [&](int rank) {
    return rank == group_info_.rank || closing.contains(job_ranks_[rank]) || is_absent(rank);
  };
  if (call.is_message() && call.envelope.peer != Call::kAnyPeer) {
    return is_done(call.envelope.peer);
  }
  const auto ends_before_it = [&](int rank) {
    const auto* notice = find_in(closing, job_ranks_[rank]);
    return notice != nullptr && notice->value.calls < call.number();
  };
  const std::vector<int> ranks = indices(group_info_.size());
  return call.is_message() ? std::ranges::all_of(ranks, is_done)
                           : std::ranges::any_of(ranks, ends_before_it);
}

bool GroupMembership::is_absent(int rank) {
  return std::ranges::count(losses(), rank, &PeerLoss::rank) > 0;
}

std::vector<int> GroupMembership::present_members() {
  std::vector<int> members = job_ranks_;
  for (const PeerLoss& peer_loss : losses()) {
    std::erase(members, job_ranks_[peer_loss.rank]);
  }
  return members;
}

bool GroupMembership::all_others_left() {
  return std::ranges::count(losses(), PeerLoss::Kind::Left, &PeerLoss::kind) + 1 >=
         group_info_.size();
}

std::optional<Failure> GroupMembership::first_loss() {
  return after_start(
      blame([](const PeerLoss& peer_loss) { return peer_loss.kind != PeerLoss::Kind::Left; }));
}

std::optional<Failure> GroupMembership::first_loss_or_leave() {
  return after_start(blame([](const PeerLoss&) { return true; }));
}

std::optional<Failure> GroupMembership::loss_blocking(const Call& call) {
  if (losses().empty()) {
    return std::nullopt;
  }
  const bool nobody_remains = all_others_left();
  return after_start(blame([&](const PeerLoss& peer_loss) {
    const bool left = peer_loss.kind == PeerLoss::Kind::Left;
    if (!call.is_message()) {
      return !left || peer_loss.calls < call.number();
    }
    if (call.envelope.peer == Call::kAnyPeer) {
      return !left || nobody_remains;
    }
    return peer_loss.rank == call.envelope.peer || peer_loss.kind == PeerLoss::Kind::Broken;
  }));
}

std::optional<Failure> GroupMembership::loss_blocking_setup() {
  // Ignore a rank that created the group and has already left it.
  const auto leave_notices = job_->view().notices<LeaveNotice>(group_);
  if (auto loss = blame([&](const PeerLoss& peer_loss) {
        return peer_loss.kind != PeerLoss::Kind::Left ||
               !leave_notices.contains(job_ranks_[peer_loss.rank]);
      })) {
    return loss;
  }
  if (!leave_notices.empty()) {
    creator_.reset();  // all ranks have come
  } else if (!creator_ && age_.elapsed() > kCancelCheckInterval) {
    CallOrigin origin;
    program_hooks.locate(origin);
    Wait wait;
    wait.kind = Wait::Kind::Creation;
    wait.group = group_;
    wait.size = group_info_.size();
    wait.members = job_ranks_;
    wait.name = group_info_.name;
    wait.call = cat("new_group, making group \"", group_info_.name, "\"");
    wait.place = origin.text();
    creator_.emplace(monitor_->activity(), std::move(wait), setup_timeout_ <= kShortTimeout);
  }
  return creator_ ? creator_->check() : std::nullopt;
}

std::optional<Failure> GroupMembership::first_to_leave_job() const {
  const auto from_world = job_->view().notices<LeaveNotice>(job_->world_group());
  const auto from_here = job_->view().notices<LeaveNotice>(group_);
  std::map<std::uint64_t, int> leavers;  // by order
  for (int rank = 0; rank < group_info_.size(); ++rank) {
    const auto* leave_notice = find_in(from_world, job_ranks_[rank]);
    if (leave_notice != nullptr && leave_notice->value.closed &&
        !from_here.contains(job_ranks_[rank])) {
      leavers[leave_notice->order] = rank;
    }
  }
  if (leavers.empty()) {
    return std::nullopt;
  }
  const int first = leavers.begin()->second;
  return job_->loss(job_ranks_[first], group_info_.ranks[first], {PeerState::Kind::Left, ""},
                    false);
}

}  // namespace ucc_safe
