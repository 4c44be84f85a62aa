// This process's view of the other ranks of its job, and its announcements to them.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "membership/failure_detector.h"
#include "membership/notices.h"

namespace ucc_safe {

// A lower `order` means that the value arrived earlier.
template <typename Value>
struct Ordered {
  Value value;
  std::uint64_t order = 0;
};

template <typename Value>
using ByRank = std::map<int, Ordered<Value>>;

// The entry that arrived first. There must be one.
template <typename Value>
const auto& earliest(const ByRank<Value>& entries) {
  return *std::ranges::min_element(entries, {}, [](auto& entry) { return entry.second.order; });
}

// Owns the job's failure detector, and stores what it reports. All ranks here are job ranks: ranks
// in the job's first default group. Thread-safe.
class MembershipView {
 public:
  using MessageHandler = std::function<void(int sender, std::string message)>;  // must not block

  MembershipView(Listener listener, const Credentials& credentials, FailureDetector::Timing timing);

  FailureDetector& detector() { return detector_; }

  // Increases, and rings the Doorbell, whenever a peer state or a notice is stored.
  std::uint64_t version() const { return version_.load(std::memory_order_acquire); }
  ByRank<PeerState> peer_states() const;

  // Tells all other ranks. The `subject` is usually a group.
  void announce(std::uint64_t subject, const Notice& notice);
  // What the other ranks have last announced about `subject`.
  template <typename Kind>
  ByRank<Kind> notices(std::uint64_t subject) const {
    ByRank<Kind> found;
    for (const auto& [sender, notice] : stored({subject, Notice(Kind()).index()})) {
      found[sender] = {std::get<Kind>(notice.value), notice.order};
    }
    return found;
  }

  // A group's leave and closing notices are kept only between these two calls.
  void add_group(GroupId group);
  void remove_group(GroupId group);

  // The messages of a higher layer are not stored, but handed to its subscribers. They may be lost.
  void subscribe(const void* owner, MessageHandler handler);
  void unsubscribe(const void* owner);
  void send(int job_rank, const std::string& message);
  void send_with_heartbeats(const std::string& message);

  // Backs a shrink, unless this rank has backed one of the same group to other ranks.
  bool back_shrink(const ShrinkProposal& proposal);
  bool has_backed_others(GroupId group) const;  // a shrink that leaves this rank out

 private:
  using Topic = std::pair<std::uint64_t, std::size_t>;  // a subject, and an index of Notice

  ByRank<Notice> stored(Topic topic) const;
  // These run on the detector's thread.
  void on_peer_state(int job_rank, const PeerState& peer_state);
  void on_notice(int sender, std::string_view body);
  void store(int sender, std::uint64_t subject, const Notice& notice);

  const int self_;
  std::atomic<std::uint64_t> version_{0};
  std::set<std::uint64_t> answered_;  // shrink proposals; only for the detector's thread

  mutable std::mutex mutex_;
  ByRank<PeerState> peer_states_;
  std::set<GroupId> groups_;
  std::map<Topic, ByRank<Notice>> notices_;
  // It outlives a group, so that a rank that has gone on still refuses the others.
  std::map<GroupId, std::vector<int>> backed_survivors_;
  std::map<const void*, MessageHandler> subscribers_;

  FailureDetector detector_;  // last, since its thread uses the rest
};

}  // namespace ucc_safe
