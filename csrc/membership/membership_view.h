// What this process knows about the other members of its job, and what it tells them.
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

// A member's notice that it has left one group.
struct LeaveNotice {
  std::uint64_t calls = 0;  // the collectives that it finished there
  bool failed = false;
  Failure failure;      // why it failed; of a clean departure, at most a remark in the message
  bool closed = false;  // it has destroyed the group; after a failure, a second notice says so

  void fields(auto& io) { io(calls, failed, failure, closed); }
};

// A member's answer to "where are you?".
struct StatusReply {
  std::uint64_t calls = 0;  // the collectives that it has made on the group
  std::string last_call;
  std::string stack;  // only if it is the one that others wait for

  void fields(auto& io) { io(calls, last_call, stack); }
};

// Asks for the positions that explain why one call is stuck.
struct StatusRequest {
  static constexpr int kEveryone = -1;

  std::uint64_t call = 0;  // a collective's number
  int member = kEveryone;  // or the other end of a message

  void fields(auto& io) { io(call, member); }
  bool operator==(const StatusRequest&) const = default;
};

// Where the store of a shrunken job is.
struct Proposal {
  std::uint64_t attempt = 0;  // a digest of the survivors, and of how often they have shrunk
  std::uint16_t port = 0;

  void fields(auto& io) { io(attempt, port); }
};

// Owns the job's monitor. Ranks here are members: numbers in the job's first default group. Any
// thread may call.
class MembershipView : private FailureDetector::Observer {
 public:
  // `order` tells which news came first.
  template <typename Value>
  struct Ordered {
    Value value;
    std::uint64_t order = 0;
  };

  struct Hooks {
    std::function<void()> on_change;             // must not block
    std::function<std::string()> python_stacks;  // may block for a moment
  };

  using CallCount = std::shared_ptr<const std::atomic<std::uint64_t>>;

  MembershipView(Listener listener, const Credentials& credentials, FailureDetector::Timing timing,
                 Hooks hooks);
  MembershipView(const MembershipView&) = delete;
  MembershipView& operator=(const MembershipView&) = delete;
  virtual ~MembershipView();

  FailureDetector& detector() { return *detector_; }

  // Changes whenever a fate or a departure arrives.
  std::uint64_t version() const { return version_.load(std::memory_order_acquire); }
  std::map<int, Ordered<PeerState>> peer_states() const;

  // Notices about a group count between these two calls.
  void follow(GroupId group, CallCount calls);
  void forget(GroupId group);

  void announce_leave(GroupId group, const LeaveNotice& leave_notice);
  std::map<int, Ordered<LeaveNotice>> leave_notices(GroupId group) const;

  void ask(GroupId group, const StatusRequest& request);
  std::map<int, StatusReply> replies(GroupId group, const StatusRequest& request) const;

  // Tells those who are busy making a subgroup of `world` that they wait in vain.
  void announce_shrink(GroupId world, const Failure& cause);
  std::optional<Failure> shrink_of(GroupId world) const;

  void propose(const Proposal& proposal);
  std::optional<Proposal> proposal_of(int member) const;

 private:
  struct StatusQuery {
    StatusRequest request;
    Clock::time_point asked;
    std::map<int, StatusReply> replies;
  };

  struct GroupState {
    CallCount calls;
    std::map<int, Ordered<LeaveNotice>> leave_notices;
    std::deque<StatusQuery> queries;  // the last few
  };

  // Lets answers be written on threads that may outlive the board.
  struct DetectorRef {
    std::mutex mutex;
    FailureDetector* detector = nullptr;
  };

  void on_peer_state(int member, const PeerState& peer_state) override;
  void on_notice(int writer, std::string_view body) override;
  // Needs mutex_. Returns false if that question was asked a moment ago.
  bool open_query(GroupId group, GroupState& state, const StatusRequest& request);
  void answer(GroupId group, const GroupState& state, const StatusRequest& request);

  const int self_;
  const Hooks hooks_;
  std::atomic<std::uint64_t> version_{0};

  mutable std::mutex mutex_;
  std::map<int, Ordered<PeerState>> peer_states_;
  std::map<GroupId, GroupState> groups_;
  std::map<int, Proposal> proposals_;
  std::map<GroupId, Failure> shrinks_;

  const std::shared_ptr<DetectorRef> detector_ref_ = std::make_shared<DetectorRef>();
  std::unique_ptr<FailureDetector> detector_;
};

}  // namespace ucc_safe
