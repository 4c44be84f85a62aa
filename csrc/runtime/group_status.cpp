// What a group contributes to its rank's status.
#include <ranges>

#include "runtime/group.h"

namespace ucc_safe {
namespace {

constexpr std::size_t kMessagesListed = 512;
constexpr std::size_t kWaitsPerGroup = 32;

}  // namespace

void Group::describe(RankStatus& status, std::vector<Wait>& waits) {
  const std::scoped_lock lock(drive_mutex_);
  GroupStatus& group = status.groups.emplace_back();
  group.id = id_;
  group.name_digest = name_digest_;
  DeviceCall on_device;
  {
    const std::scoped_lock inbox_lock(inbox_mutex_);
    group.calls = group.calls_on_device = calls_made();
    group.lists_all_messages = !has_input_ && active_;
    on_device = device_call_;
  }
  if (!active_) {
    // All calls of the group fail, so none waits for this rank.
    group.calls = group.calls_on_device = UINT64_MAX;
    return;
  }
  const P2PMatcher& matcher = active_->matcher;
  if (status.is_blocked && uses_device_) {
    status.is_blocked = false;
    status.why_not_blocked = "uses a GPU";
  }

  const std::size_t most_waits = waits.size() + kWaitsPerGroup;
  const auto add_if_stalled = [&](const Call& call) {
    if (call.is_awaited(Clock::now()) && waits.size() < most_waits) {
      waits.push_back(wait_for(call, group_info_, *membership_));
      waits.back().seconds = watchdog_.stalled_for(call).count();
    }
  };
  if (!queue_.empty()) {
    add_if_stalled(*queue_.front());
  }
  if (const auto call = on_device.call.lock()) {
    group.calls_on_device = call->number() - (on_device.started ? 0 : 1);
    if (on_device.started && on_device.is_awaited) {
      waits.push_back(wait_for(*call, group_info_, *membership_));
      waits.back().seconds = Seconds(Clock::now() - *on_device.started).count();
      waits.back().is_on_device = true;
    }
  }

  for (const auto& [number, message] : matcher.pending()) {
    if (group.messages.size() == kMessagesListed) {
      group.lists_all_messages = false;
      break;
    }
    const int peer = message->envelope.peer;
    group.messages.push_back({message->signature.kind == CallKind::Send, message->is_matched_,
                              number, peer == Call::kAnyPeer ? peer : job_ranks_[peer],
                              message->envelope.tag});
    add_if_stalled(*message);
  }
  for (int peer = 0; peer < group_info_.size(); ++peer) {
    if (matcher.recvs_matched(peer) + matcher.sends_finished(peer) > 0) {
      group.traffic.push_back(
          {job_ranks_[peer], matcher.recvs_matched(peer), matcher.sends_finished(peer)});
    }
  }
}

void Group::note_device_progress(DeviceCall oldest, Seconds waited) {
  activity_->pace.add_wait(waited);
  const std::scoped_lock lock(inbox_mutex_);
  device_call_ = std::move(oldest);
}

std::optional<Failure> Group::possible_deadlock() {
  const std::scoped_lock lock(drive_mutex_);
  const auto cycle = membership_ ? membership_->monitor()->recent_cycle() : std::nullopt;
  return cycle ? std::optional(cycle->failure) : std::nullopt;
}

}  // namespace ucc_safe
