// A process group: queues its calls, runs them, and fails them.
#pragma once

#include <deque>
#include <mutex>

#include "collectives/guard.h"
#include "p2p/matcher.h"
#include "runtime/group_membership.h"
#include "runtime/watchdog.h"

namespace ucc_safe {

// Collectives run one at a time, in submission order; sends and recvs run concurrently with them. A
// thread that waits for a call drives the group, and the progress thread drives it while no thread
// waits. The first failure is permanent. Thread-safe.
class Group : public std::enable_shared_from_this<Group> {
 public:
  struct Status {
    std::vector<std::string> engines;
    std::vector<std::string> transports;
    std::map<std::string, std::string> declined;
    std::map<std::string, std::uint64_t> calls;  // by engine
    std::optional<Failure> failure;
    std::vector<int> slow;  // global ranks of members
  };

  // The oldest collective that has been launched on a device, and that it has not finished.
  struct DeviceCall {
    std::weak_ptr<const Call> call;
    std::optional<Clock::time_point> started;
    bool is_awaited = false;  // it, or a later one
  };

  // `membership` is null for a group of one.
  Group(GroupInfo group_info, Topology topology, std::unique_ptr<GroupMembership> membership);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group();

  const GroupInfo& group_info() const { return group_info_; }
  void rename(std::string name) { group_info_.name = std::move(name); }  // before the first call
  std::uint64_t calls_made() const { return calls_made_; }
  GroupId id() const { return id_; }  // the same on all ranks; 0 for a group of one
  bool forked() const { return fork_guard_.forked(); }
  void refuse_if_forked() const;

  // Starts the call in the background. An `eager` call is cheap, so it first runs on this thread
  // for as long as it makes progress.
  void submit(const CallPtr& call, bool eager = false);
  // Submits a message that the caller is about to launch on a device. Returns false and does
  // nothing if it would overtake a message that is not launched yet.
  bool submit_launched(const CallPtr& message);
  // The progress thread may pick up an eager call a millisecond late. This drives the call for up
  // to `spin`, and then wakes that thread.
  void hurry(const Call& call, Seconds spin = 0s);
  // Submits the call and waits for it, without waking another thread.
  void run(const CallPtr& call, const CancelCheck& cancel_check);
  // Returns false if `limit` passes first; the call keeps running. If `cancel_check` throws
  // Interrupted, the group fails.
  bool wait(Call& call, Seconds limit, const CancelCheck& cancel_check);

  // Fails the group. No call is in progress when this returns.
  void fail(const Failure& cause);
  // A `remark` is appended to what the other ranks hear, such as "rank 2 aborted the group".
  void abort(const std::string& remark);  // requested by the user
  int aborts() const { return aborts_; }
  // The result tells whether the group has been aborted or closed since this call.
  std::function<bool()> watch_for_end();
  Failure destroyed() const;                  // what calls fail with after close()
  void interrupt(const std::string& remark);  // aborts because of a signal
  // Declares that no more calls will be made. Those in progress have their whole timeout, unless
  // `is_hurried` or they wait only for ranks that are closing too. Then has_given_up() turns true
  // after a few seconds without progress.
  void begin_close(bool is_hurried);
  bool has_given_up() const { return has_given_up_; }
  bool has_futures() const { return !forked() && !futures_->empty(); }
  // After begin_close(): waits for the calls in progress and their callbacks.
  void finish_calls(const CancelCheck& cancel_check);
  // Does both, and tells the other ranks that this one has left.
  void close(const std::string& remark, const CancelCheck& cancel_check);

  Status status();
  // Adds the group to `status`, and to `waits` the stalled calls that the program depends on.
  void describe(RankStatus& status, std::vector<Wait>& waits);
  // `waited` is the time that the device has spent in the calls that it has finished meanwhile.
  void note_device_progress(DeviceCall oldest, Seconds waited);
  std::optional<Failure> possible_deadlock();  // see Monitor::recent_cycle()
  // Whether every other rank has failed the group, left it or been lost.
  bool others_are_absent();
  // Null for a group of one, and once closed.
  std::shared_ptr<Job> job() const;
  const std::vector<int>& job_ranks() const { return job_ranks_; }

  // `engine` will be released with the group's own. Call only from the body of a collective.
  void adopt(std::shared_ptr<Drainable> engine) {
    active_->topology.drainables.push_back(std::move(engine));
  }

  // `path` must live until it is replaced.
  void set_direct_path(DirectPath* path);
  // Answers receivers' requests to connect, even if this rank has no call in progress. If
  // `is_stalled`, it declines those that it cannot accept yet.
  void poll_requests(bool is_stalled);

  // For the progress thread.
  bool poll();  // returns whether it made progress
  bool busy() const { return incomplete_.load() > 0; }
  bool driven() const { return drivers_.load() > 0; }
  bool will_ring() const { return will_ring_ && polling_ == 0; }

 private:
  // The state that is discarded when the group fails.
  struct ActiveState {
    ActiveState(const GroupInfo& group_info, Topology topology, bool checks);

    Topology topology;
    Guard guard;
    P2PMatcher matcher;
    Task running;  // the body of the first collective
  };

  void note_origin(Call& call, bool caller_waits);
  bool awaits_callbacks();
  CallPtr call_to_await();
  void await_idle(const CancelCheck& cancel_check);

  void enqueue(const CallPtr& call);
  void add_to_inbox(const CallPtr& call);  // needs inbox_mutex_
  void start(const Call& call, bool eager);
  template <typename Done>
  bool drive(Call* awaited, Done done, Seconds limit, const CancelCheck& cancel_check);
  void check_for_deadlock(const Call& call, bool expires, std::optional<BlockedThread>& blocked);

  // These need drive_mutex_.
  bool advance();
  void admit();
  bool advance_collective();
  void run_watchdog();
  std::vector<Call*> calls_in_progress() const;
  Call* most_urgent_queued() const;
  bool should_give_up();
  void end_calls(const Failure& cause, bool tell_others);
  void complete(CallPtr call);

  const ForkGuard fork_guard_;
  GroupInfo group_info_;
  const GroupId id_;
  const std::uint64_t name_digest_;  // of the name that it was created under
  const std::vector<int> job_ranks_;
  const bool will_ring_;
  const std::shared_ptr<Activity> activity_;  // null for a group of one
  const std::shared_ptr<PendingFutures> futures_ = PendingFutures::make(id_);
  std::atomic<std::uint64_t> calls_made_{0};  // collectives
  std::atomic<std::size_t> incomplete_{0};
  std::atomic<std::size_t> polling_{0};  // incomplete calls that poll a device
  std::atomic<bool> request_poll_due_{false};
  std::atomic<bool> declines_requests_{false};
  std::atomic<int> drivers_{0};
  std::atomic<bool> closing_{false};
  std::atomic<int> aborts_{0};
  std::atomic<bool> has_given_up_{false};

  // Guards the members of this block. Held only briefly, so that submitting never waits for a poll.
  mutable std::mutex inbox_mutex_;
  std::vector<CallPtr> inbox_;
  std::optional<Failure> requested_failure_;
  std::uint64_t messages_made_ = 0;
  std::shared_ptr<Job> job_;
  DeviceCall device_call_;
  std::atomic<bool> has_input_{false};

  // Held by the thread that is polling, and guards all members below. Take it before inbox_mutex_.
  std::mutex drive_mutex_;
  std::unique_ptr<GroupMembership> membership_;
  Watchdog watchdog_;
  std::unique_ptr<ActiveState> active_;  // null once failure_ is set
  std::deque<CallPtr> queue_;
  std::deque<CallPtr> arrivals_;  // calls on their way to queue_, the matcher or completion
  std::vector<CallPtr> completed_;
  std::optional<Failure> failure_;
  Drainables failed_engines_;  // released by close()
  bool uses_device_ = false;
  std::optional<bool> close_is_hurried_;
  std::uint64_t calls_finished_ = 0;
  Status status_;
  std::uint64_t inter_node_calls_ = 0;
  std::uint64_t intra_node_calls_ = 0;
  Clock::time_point next_watchdog_run_{};
  std::optional<Stopwatch> since_progress_;
};

}  // namespace ucc_safe
