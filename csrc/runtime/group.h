// A process group: its queue of calls, and what becomes of them.
#pragma once

#include <deque>
#include <mutex>

#include "collectives/guard.h"
#include "p2p/matcher.h"
#include "runtime/group_membership.h"
#include "runtime/watchdog.h"

namespace ucc_safe {

// Collectives run one at a time, in the order in which they were submitted; messages run beside
// them. Any thread may call, and any may drive: a thread that waits does the work itself, and the
// progress thread does it while nobody waits. The first failure ends the group for good.
class Group : public std::enable_shared_from_this<Group> {
 public:
  using CallCount = std::shared_ptr<std::atomic<std::uint64_t>>;

  struct Status {
    std::vector<std::string> engines;
    std::map<std::string, std::string> declined;
    std::map<std::string, std::uint64_t> calls;  // by engine
    std::optional<Failure> failure;
  };

  // A group of one has no attendance.
  Group(GroupInfo group_info, Topology topology, std::unique_ptr<GroupMembership> membership,
        CallCount calls);

  const GroupInfo& group_info() const { return group_info_; }
  void rename(std::string name) { group_info_.name = std::move(name); }  // before the first call
  std::uint64_t calls_made() const { return *calls_made_; }
  GroupId id() const { return id_; }  // the same on all members; 0 for a group of one
  bool forked() const { return fork_guard_.forked(); }
  void refuse_if_forked() const;

  // Starts the call in the background. An `eager` one is cheap, and goes as far as it can at once.
  void submit(const CallPtr& call, bool eager = false);
  // The same for a message that is about to be launched. Returns false, and does nothing, if it
  // would overtake one that has not been.
  bool submit_launched(const CallPtr& message);
  // An eager call may get its next step a millisecond late. This drives it for up to `spin`, and
  // then wakes the progress thread.
  void hurry(const Call& call, Seconds spin = 0s);
  // Submits it and waits, without waking another thread.
  void run(const CallPtr& call, const CancelCheck& cancel_check);
  // Returns false if `limit` passes first, and the call goes on. If `watch` throws, the group
  // fails.
  bool wait(Call& call, Seconds limit, const CancelCheck& cancel_check);

  // When it returns, no call is in progress.
  void fail(const Failure& cause);
  void abort();  // for the user
  bool was_aborted() const { return was_aborted_; }
  Failure destroyed() const;  // what calls fail with after close()
  void interrupt();           // aborts because of a signal
  // Lets calls finish while they advance, and tells the others how far this rank got. `remark`
  // continues the sentence "rank 2 left the group after call 7".
  void close(const std::string& remark, const CancelCheck& cancel_check);

  Status status();
  // Whether every other member has failed the group, left it or been lost.
  bool others_are_absent();
  // Null for a group of one, and once closed.
  std::shared_ptr<Job> job() const;
  const std::vector<int>& members() const { return members_; }

  // For the body of a collective: `engine` is released along with the group's own.
  void adopt(std::shared_ptr<Drainable> engine) {
    active_->topology.drainables.push_back(std::move(engine));
  }

  // `path` must live until it is replaced.
  void set_direct_path(DirectPath* path);
  // Answers the receivers that ask to connect, even if this rank has no call in progress.
  // A rank that `is_stalled` declines if it cannot accept yet.
  void poll_requests(bool is_stalled);

  // For the progress thread.
  bool poll();  // returns whether anything advanced
  bool busy() const { return incomplete_.load() > 0; }
  bool driven() const { return drivers_.load() > 0; }
  bool will_ring() const { return will_ring_ && polling_ == 0; }

 private:
  // All that a failure throws away at once.
  struct ActiveState {
    ActiveState(const GroupInfo& group_info, Topology topology, bool checks);

    Topology topology;
    Guard guard;
    P2PMatcher matcher;
    Task running;  // the body of the first collective
  };

  void enqueue(const CallPtr& call);
  void add_to_inbox(const CallPtr& call);  // needs inbox_mutex_
  void start(const Call& call, bool eager);
  template <typename Done>
  bool drive(Done done, Seconds limit, const CancelCheck& cancel_check);

  // These need drive_mutex_.
  bool advance();
  void admit();
  bool advance_collective();
  void run_watchdog();
  void end_calls(const Failure& cause, bool tell_others);
  void complete(CallPtr call);

  const ForkGuard fork_guard_;
  GroupInfo group_info_;
  const GroupId id_;
  const std::vector<int> members_;
  const CallCount calls_made_;
  const bool will_ring_;
  std::atomic<std::size_t> incomplete_{0};
  std::atomic<std::size_t> polling_{0};  // of those, the ones that poll a device
  std::atomic<bool> request_poll_due_{false};
  std::atomic<bool> declines_requests_{false};
  std::atomic<int> drivers_{0};
  std::atomic<bool> closing_{false};
  std::atomic<bool> was_aborted_{false};
  std::atomic<Seconds> quiet_for_{};  // how long calls have been pending with no advance

  mutable std::mutex
      inbox_mutex_;  // never held for long, so that submitting does not wait for a step
  std::vector<CallPtr> inbox_;
  std::optional<Failure> ordered_failure_;
  std::uint64_t messages_made_ = 0;
  std::shared_ptr<Job> job_;
  std::atomic<bool> has_input_{false};

  std::mutex drive_mutex_;
  std::unique_ptr<GroupMembership> membership_;
  Watchdog watchdog_;
  std::unique_ptr<ActiveState> active_;  // null once failure_ is set
  std::deque<CallPtr> queue_;
  std::deque<CallPtr> arrivals_;  // out of the inbox, and not yet in the queue or the mailbox
  std::vector<CallPtr> completed_;
  std::optional<Failure> failure_;
  std::uint64_t calls_finished_ = 0;
  Status status_;
  std::uint64_t inter_node_calls_ = 0;
  std::uint64_t intra_node_calls_ = 0;
  Clock::time_point next_watchdog_run_{};
  std::optional<Stopwatch> since_advance_;
};

}  // namespace ucc_safe
