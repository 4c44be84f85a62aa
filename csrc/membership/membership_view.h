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

// How far a rank has got; the reply to a StatusRequest.
struct StatusReply {
  std::uint64_t calls = 0;  // collectives that it has issued on the group
  std::string last_call;
  std::string refusal;  // why a later call was refused, if one was
  std::string stack;    // Python stacks, only from a rank that others are waiting for

  void fields(auto& io) { io(calls, last_call, refusal, stack); }
};

// Asks ranks for their status, to explain why a call is stuck.
struct StatusRequest {
  static constexpr int kEveryone = -1;

  std::uint64_t call = 0;  // the stuck collective's sequence number, or 0
  int member = kEveryone;  // for a stuck send or receive, the job rank of the peer

  void fields(auto& io) { io(call, member); }
  bool operator==(const StatusRequest&) const = default;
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

  using CallCount = std::shared_ptr<const std::atomic<std::uint64_t>>;

  MembershipView(Listener listener, const Credentials& credentials, FailureDetector::Timing timing,
                 Hooks hooks);
  MembershipView(const MembershipView&) = delete;
  MembershipView& operator=(const MembershipView&) = delete;
  virtual ~MembershipView();

  FailureDetector& detector() { return *detector_; }

  // Increases whenever a peer state or a leave notice arrives.
  std::uint64_t version() const { return version_.load(std::memory_order_acquire); }
  std::map<int, Ordered<PeerState>> peer_states() const;

  // A group's leave notices and status requests are ignored except between these two calls.
  void add_group(GroupId group, CallCount calls);
  void remove_group(GroupId group);

  void announce_leave(GroupId group, const LeaveNotice& leave_notice);
  std::map<int, Ordered<LeaveNotice>> leave_notices(GroupId group) const;

  // Tells the others that this rank is waiting for its `calls`, and will make no more.
  void announce_closing(GroupId group, std::uint64_t calls);
  std::optional<std::uint64_t> calls_at_closing(GroupId group, int job_rank) const;

  void request_status(GroupId group, const StatusRequest& request);
  std::map<int, StatusReply> replies(GroupId group, const StatusRequest& request) const;

  // Tells ranks that are creating a subgroup of `world` to stop waiting.
  void announce_shrink(GroupId world, const Failure& cause);
  std::optional<Failure> shrink_of(GroupId world) const;

  // Backs the shrink of `group` to `survivors`, unless this rank has backed one to other ranks.
  bool back_shrink(GroupId group, const std::vector<int>& survivors);
  // Asks the other ranks to do so. An answer says whether its rank has.
  void propose_shrink(GroupId group, const std::vector<int>& survivors);
  std::map<int, bool> shrink_answers(GroupId group, const std::vector<int>& survivors) const;

  void announce_store(const StoreAddress& proposal);
  std::optional<StoreAddress> store_of(int job_rank) const;

 private:
  struct Notice;

  struct StatusQuery {
    StatusRequest request;
    Clock::time_point requested_at;
    std::map<int, StatusReply> replies;
  };

  struct GroupState {
    CallCount calls;
    std::map<int, Ordered<LeaveNotice>> leave_notices;
    std::map<int, std::uint64_t> calls_at_closing;
    std::deque<StatusQuery> queries;  // the most recent, newest first
  };

  // It outlives its group, so that a rank that has gone on still refuses the others.
  struct ShrinkVote {
    std::vector<int> backed;
    std::map<std::uint64_t, std::map<int, bool>> answers;  // by the digest of the survivors
  };

  // Lets reply threads, which may outlive this object, use the detector while it exists.
  struct DetectorRef {
    std::mutex mutex;
    FailureDetector* detector = nullptr;
  };

  void on_peer_state(int job_rank, const PeerState& peer_state) override;
  void on_notice(int sender, std::string_view body) override;
  void on_group_notice(int sender, const Notice& notice, GroupState& state);  // needs mutex_
  void answer_shrink(GroupId group, const std::vector<int>& survivors);
  // Needs mutex_. Returns false if the same request was made a moment ago.
  bool open_query(GroupId group, GroupState& state, const StatusRequest& request);
  void send_reply(GroupId group, const GroupState& state, const StatusRequest& request);

  const int self_;
  const Hooks hooks_;
  std::atomic<std::uint64_t> version_{0};

  mutable std::mutex mutex_;
  std::map<int, Ordered<PeerState>> peer_states_;
  std::map<GroupId, GroupState> groups_;
  std::map<int, StoreAddress> proposals_;
  std::map<GroupId, Failure> shrinks_;
  std::map<GroupId, ShrinkVote> shrink_votes_;

  const std::shared_ptr<DetectorRef> detector_ref_ = std::make_shared<DetectorRef>();
  std::unique_ptr<FailureDetector> detector_;
};

}  // namespace ucc_safe
