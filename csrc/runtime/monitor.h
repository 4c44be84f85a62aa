// The thread that looks at the whole job: for timeouts, deadlocks, slow ranks and `ucc-safe top`.
#pragma once

#include <condition_variable>
#include <future>

#include "runtime/activity.h"
#include "runtime/diagnosis.h"
#include "runtime/live_view.h"
#include "runtime/slow_ranks.h"

namespace ucc_safe {

// In a survey, one rank asks all others for their status over the failure detector's links. While
// any rank has a long wait, one of those that do surveys the job every few seconds, and tells the
// ranks in a deadlock. Thread-safe.
class Monitor {
 public:
  // The job's monitor, which lives as long as one of its groups. Throws std::system_error.
  static std::shared_ptr<Monitor> of(const std::shared_ptr<Job>& job);

  explicit Monitor(std::shared_ptr<Job> job);
  Monitor(const Monitor&) = delete;
  Monitor& operator=(const Monitor&) = delete;
  ~Monitor();

  const std::shared_ptr<Activity>& activity() const { return activity_; }
  std::vector<int> slow_ranks() const { return slow_ranks_.list(); }  // job ranks

  // Surveys the job for explain_wait(). `wait` must list its members.
  std::future<Failure> explain(Wait wait);
  // Logs a warning, and leaves it as this rank's report until the wait is over.
  void warn_of_stall(const Failure& stall);
  // Describes the cycle that this rank is in or waits behind, if there is one.
  std::optional<Verdict> recent_cycle() const;

 private:
  struct Request {
    std::uint64_t id = 0;
    bool seeks_deadlocks = false;
    bool wants_stack = false;
    bool wants_proof = false;          // that the rank is blocked
    std::vector<std::string> names{};  // of the groups whose Namings it wants

    void fields(auto& io) { io(id, seeks_deadlocks, wants_stack, wants_proof, names); }
  };

  struct Reply {
    std::uint64_t id = 0;
    RankStatus status;

    void fields(auto& io) { io(id, status); }
  };

  using Message = std::variant<Request, Reply, Verdict, WaitShares, Lateness>;

  // Only our thread calls these.
  void run();
  void explain_waits();
  void seek_deadlocks();
  void check_pace();
  bool has_waited(Seconds duration);
  void withdraw_stall_if_over();
  // Asks `ranks`, or else all. Answers other ranks' requests meanwhile.
  Statuses survey(Request request, const std::optional<std::vector<int>>& ranks = std::nullopt);
  // Handles messages until `done`, or until `limit` has passed.
  void serve(Seconds limit, const std::function<bool()>& done);
  void handle(int sender, Message message);
  void on_verdict(const Verdict& verdict);
  RankStatus own_status(const Request& request);

  const std::shared_ptr<Job> job_;
  const std::shared_ptr<Activity> activity_ = std::make_shared<Activity>();
  SlowRanks slow_ranks_;
  std::atomic<bool> stopping_{false};
  std::atomic<bool> is_asked_to_explain_{false};

  mutable std::mutex mutex_;  // guards this block; no other lock is taken under it
  std::condition_variable wakeup_;
  std::vector<std::pair<int, std::string>> inbox_;
  std::vector<std::pair<Wait, std::promise<Failure>>> to_explain_;
  std::optional<std::uint64_t> calls_at_stall_;
  std::optional<std::pair<Clock::time_point, Verdict>> last_cycle_;

  // Only for our thread.
  LiveView live_view_;
  std::uint64_t survey_id_ = 0;
  Statuses replies_;
  Clock::time_point last_deadlock_survey_{};
  std::pair<Clock::time_point, std::string> last_stack_;
  std::deque<std::pair<Clock::time_point, Pace::Totals>> recent_totals_;

  std::thread thread_;
};

}  // namespace ucc_safe
