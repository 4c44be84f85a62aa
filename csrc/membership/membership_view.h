// This process's view of the other ranks of its job, and its announcements to them.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "common/error.h"
#include "membership/failure_detector.h"

namespace ucc_safe {

using GroupId = std::uint64_t;

// Announces that a rank has left one group.
struct LeaveNotice {
  std::uint64_t calls = 0;  // collectives that it finished in the group
  bool failed = false;
  Failure failure;      // after a clean leave, only an optional remark in `message`
  bool closed = false;  // it destroyed the group; after a failure, sent in a second notice

  void fields(auto& io) { io(calls, failed, failure, closed); }
};

// Announces the port of the store for a job that is shrinking.
struct StoreAddress {
  std::uint64_t attempt = 0;  // hash of the survivors and the number of shrinks so far
  std::uint16_t port = 0;

  void fields(auto& io) { io(attempt, port); }
};

// Owns the job's failure detector, and stores what it reports. All ranks here are job ranks: ranks
// in the job's first default group. Thread-safe.
class MembershipView : private FailureDetector::Observer {
 public:
  // A lower `order` means that the value arrived earlier.
  template <typename Value>
  struct Ordered {
    Value value;
    std::uint64_t order = 0;
  };

  struct Hooks {
    std::function<void()> on_change;             // must not block
    std::function<std::string()> python_stacks;  // may block briefly
  };

  using LetterHandler = std::function<void(int sender, std::string letter)>;  // must not block

  MembershipView(Listener listener, const Credentials& credentials, FailureDetector::Timing timing,
                 Hooks hooks);
  MembershipView(const MembershipView&) = delete;
  MembershipView& operator=(const MembershipView&) = delete;
  virtual ~MembershipView();

  FailureDetector& detector() { return *detector_; }

  // Increases whenever a peer state or a leave notice arrives.
  std::uint64_t version() const { return version_.load(std::memory_order_acquire); }
  std::map<int, Ordered<PeerState>> peer_states() const;

  // A group's notices are ignored except between these two calls.
  void add_group(GroupId group);
  void remove_group(GroupId group);

  void announce_leave(GroupId group, const LeaveNotice& leave_notice);
  std::map<int, Ordered<LeaveNotice>> leave_notices(GroupId group) const;

  // Tells the others that this rank is waiting for its `calls`, and will make no more.
  void announce_closing(GroupId group, std::uint64_t calls);
  std::optional<std::uint64_t> calls_at_closing(GroupId group, int job_rank) const;

  // Letters are the notices of a higher layer, which subscribes to them. They may be lost.
  void subscribe(const void* owner, LetterHandler handler);
  void unsubscribe(const void* owner);
  void send_letter(int job_rank, const std::string& letter);
  void publish_letter(const std::string& letter);
  void send_with_heartbeats(const std::string& letter);

  std::string python_stacks() const { return hooks_.python_stacks(); }

  // Tells ranks that are creating a subgroup of `world` to stop waiting.
  void announce_shrink(GroupId world, const Failure& cause);
  std::optional<Failure> shrink_of(GroupId world) const;

  // Backs the shrink of `group` to `survivors`, unless this rank has backed one to other ranks.
  bool back_shrink(GroupId group, const std::vector<int>& survivors);
  // Asks the other ranks to do so. An answer says whether its rank has.
  bool has_backed_others(GroupId group) const;  // a shrink that leaves this rank out
  void propose_shrink(GroupId group, const std::vector<int>& survivors);
  std::map<int, bool> shrink_answers(GroupId group, const std::vector<int>& survivors) const;

  void announce_store(const StoreAddress& proposal);
  std::optional<StoreAddress> store_of(int job_rank) const;

 private:
  struct Notice;

  struct GroupState {
    std::map<int, Ordered<LeaveNotice>> leave_notices;
    std::map<int, std::uint64_t> calls_at_closing;
  };

  // It outlives its group, so that a rank that has gone on still refuses the others.
  struct ShrinkVote {
    std::vector<int> backed;
    std::map<std::uint64_t, std::map<int, bool>> answers;  // by the digest of the survivors
  };

  void on_peer_state(int job_rank, const PeerState& peer_state) override;
  void on_notice(int sender, std::string_view body) override;
  void on_group_notice(int sender, const Notice& notice, GroupState& state);  // needs mutex_
  void answer_shrink(GroupId group, const std::vector<int>& survivors);

  const int self_;
  const Hooks hooks_;
  std::atomic<std::uint64_t> version_{0};

  mutable std::mutex mutex_;
  std::map<int, Ordered<PeerState>> peer_states_;
  std::map<GroupId, GroupState> groups_;
  std::map<int, StoreAddress> proposals_;
  std::map<GroupId, Failure> shrinks_;
  std::map<GroupId, ShrinkVote> shrink_votes_;
  std::map<const void*, LetterHandler> subscribers_;

  std::unique_ptr<FailureDetector> detector_;
};

}  // namespace ucc_safe
