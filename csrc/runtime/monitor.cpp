#include "runtime/monitor.h"

#include "common/codec.h"
#include "common/doorbell.h"
#include "diagnostics/report.h"

namespace ucc_safe {
namespace {

constexpr Seconds kTick = 100ms;
constexpr Seconds kLongWait = 1500ms;
constexpr Seconds kSurveyInterval = 1500ms;
constexpr Seconds kSurveyStagger = 400ms;  // over all ranks, so that few of them ask at once
constexpr Seconds kTimeBetweenLooks = 300ms;
constexpr Seconds kReplyTimeout = 1s;
constexpr Seconds kReplyTimePerRank = 500us;
constexpr Seconds kStackReuseTime = 500ms;
constexpr Seconds kRateWindow = 5s;
constexpr std::size_t kLongestStack = 32 * kKiB;

struct Monitors {
  std::mutex mutex;
  std::map<const Job*, std::weak_ptr<Monitor>> by_job;
};

}  // namespace

std::shared_ptr<Monitor> Monitor::of(const std::shared_ptr<Job>& job) {
  auto& monitors = per_process<Monitors>();
  const std::scoped_lock lock(monitors.mutex);
  std::erase_if(monitors.by_job, [](const auto& entry) { return entry.second.expired(); });
  auto monitor = monitors.by_job[job.get()].lock();
  if (!monitor) {
    monitors.by_job[job.get()] = monitor = std::make_shared<Monitor>(job);
  }
  return monitor;
}

Monitor::Monitor(std::shared_ptr<Job> job) : job_(std::move(job)), slow_ranks_(*job_) {
  thread_ = start_thread("ucc_safe:survey", [this] { run(); });
  job_->view().subscribe(this, [this](int sender, std::string message) {
    const std::scoped_lock lock(mutex_);
    inbox_.emplace_back(sender, std::move(message));
    wakeup_.notify_one();
  });
}

Monitor::~Monitor() {
  job_->view().unsubscribe(this);
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
    wakeup_.notify_one();
  }
  thread_.join();
  withdraw_stall_if_over();
}

std::future<Failure> Monitor::explain(Wait wait) {
  const std::scoped_lock lock(mutex_);
  is_asked_to_explain_ = true;
  wakeup_.notify_one();
  return to_explain_.emplace_back(std::move(wait), std::promise<Failure>()).second.get_future();
}

void Monitor::warn_of_stall(const Failure& stall) {
  log(Level::Warning, stall.message);
  report({.kind = "stall",
          .message = stall.message,
          .traceback = "",
          .ranks = stall.ranks,
          .is_provisional = true});
  const std::uint64_t calls = activity_->pace.totals().calls;
  const std::scoped_lock lock(mutex_);
  calls_at_stall_ = calls;
}

std::optional<Verdict> Monitor::recent_cycle() const {
  const std::scoped_lock lock(mutex_);
  return last_cycle_ && Clock::now() - last_cycle_->first < 3 * kSurveyInterval
             ? std::optional(last_cycle_->second)
             : std::nullopt;
}

void Monitor::run() {
  while (!stopping_) {
    try {
      serve(kTick, [&] { return is_asked_to_explain_.load(); });
      explain_waits();
      seek_deadlocks();
      check_pace();
      withdraw_stall_if_over();
      if (const std::vector<UniqueFd> clients = live_view_.accept(); !clients.empty()) {
        LiveView::send(clients, *job_, survey({.wants_stack = true}), slow_ranks());
      }
    } catch (const std::exception& error) {
      log(Level::Debug, cat("a survey of the job failed: ", error.what()));
    }
  }
}

void Monitor::explain_waits() {
  std::unique_lock lock(mutex_);
  auto waits = std::exchange(to_explain_, {});
  is_asked_to_explain_ = false;
  lock.unlock();
  if (waits.empty()) {
    return;
  }
  Statuses statuses = survey({});
  std::vector<int> detailed;
  for (const auto& [wait, promise] : waits) {
    for (const int rank : ranks_to_detail(statuses, job_->self(), wait)) {
      if (statuses[rank].presence == RankStatus::Presence::Answered && !contains(detailed, rank)) {
        detailed.push_back(rank);
      }
    }
  }
  for (auto& [rank, status] : survey({.wants_stack = true}, detailed)) {
    statuses.at(rank).stack = std::move(status.stack);
  }
  const std::optional<Verdict> cycle = recent_cycle();
  for (auto& [wait, promise] : waits) {
    const Failure failure = explain_wait(statuses, job_->self(), wait);
    // The first rank of a cycle to time out breaks it, which hides it from this survey.
    const bool was_in_cycle = cycle && std::ranges::includes(cycle->failure.ranks, failure.ranks) &&
                              contains(cycle->calls, wait.call_id());
    promise.set_value(was_in_cycle ? cycle->failure : failure);
  }
  Doorbell::own().ring();
}

bool Monitor::has_waited(Seconds duration) {
  return activity_->may_have_waited(duration) &&
         std::ranges::any_of(activity_->status(false).waits, [&](const Wait& wait) {
           return wait.holds_up_rank && Seconds(wait.seconds) >= duration;
         });
}

void Monitor::seek_deadlocks() {
  const Seconds stagger = kSurveyStagger * job_->global_rank(job_->self()) / job_->world().size();
  if (Clock::now() - last_deadlock_survey_ < kSurveyInterval + stagger ||
      !has_waited(kLongWait + stagger)) {
    return;
  }
  Request request{.seeks_deadlocks = true};
  const Statuses earlier = survey(request);
  if (!is_suspicious(earlier)) {
    return;
  }
  request.wants_proof = true;
  for (const auto& [rank, status] : earlier) {
    for (const Wait& wait : status.waits) {
      if (wait.kind == Wait::Kind::Creation && !contains(request.names, wait.name)) {
        request.names.push_back(wait.name);
      }
    }
  }
  serve(kTimeBetweenLooks, [&] { return is_asked_to_explain_.load(); });
  if (!has_waited(kLongWait)) {
    return;  // a rank that still waits will ask for itself
  }
  std::map<int, Verdict> verdicts = find_verdicts(earlier, survey(request));
  // This rank comes last, since its error may end the process.
  const auto own = verdicts.extract(job_->self());
  for (const auto& [rank, verdict] : verdicts) {
    job_->view().send(rank, encode<Message>(verdict));
  }
  if (own) {
    on_verdict(own.mapped());
  }
}

void Monitor::on_verdict(const Verdict& verdict) {
  if (!verdict.waits.empty()) {
    return activity_->end_waits(verdict.waits, verdict.failure);
  }
  std::unique_lock lock(mutex_);
  const bool is_new = !last_cycle_ || last_cycle_->second.calls != verdict.calls;
  last_cycle_.emplace(Clock::now(), verdict);
  lock.unlock();
  if (is_new && contains(verdict.failure.ranks, job_->global_rank(job_->self()))) {
    Failure warning = verdict.failure;
    warning.message = cat("possible ", warning.message, verdict.remark);
    warn_of_stall(warning);
  }
}

void Monitor::withdraw_stall_if_over() {
  std::unique_lock lock(mutex_);
  const auto calls_at_stall = calls_at_stall_;
  lock.unlock();
  if (calls_at_stall && activity_->pace.totals().calls > *calls_at_stall && !has_waited(1s)) {
    withdraw_provisional_report();
    lock.lock();
    calls_at_stall_.reset();
  }
}

void Monitor::check_pace() {
  const auto now = Clock::now();
  recent_totals_.emplace_back(now, activity_->pace.totals());
  while (now - recent_totals_.front().first > kRateWindow) {
    recent_totals_.pop_front();
  }
  const WaitShares shares = activity_->pace.shares();
  job_->view().send_with_heartbeats(encode<Message>(shares));
  if (const auto lateness = slow_ranks_.assess(shares)) {
    job_->view().announce(0, encode<Message>(*lateness));
  }
}

Statuses Monitor::survey(Request request, const std::optional<std::vector<int>>& ranks) {
  const std::vector<int> world = job_->world();
  std::vector<int> unanswered = ranks.value_or(world);
  survey_id_ = request.id = random_word();
  replies_.clear();
  if (request.seeks_deadlocks) {
    last_deadlock_survey_ = Clock::now();
  }
  if (!ranks) {
    job_->view().announce(0, encode<Message>(request));
  }
  for (const int rank : ranks.value_or(std::vector<int>())) {
    job_->view().send(rank, encode<Message>(request));
  }
  if (contains(unanswered, job_->self())) {
    replies_[job_->self()] = own_status(request);
  }
  serve(kReplyTimeout + kReplyTimePerRank * world.size(), [&] {
    const auto gone = job_->view().peer_states();
    std::erase_if(unanswered,
                  [&](int rank) { return replies_.contains(rank) || gone.contains(rank); });
    return unanswered.empty() || (request.seeks_deadlocks && is_asked_to_explain_);
  });

  Statuses statuses;
  const auto gone = job_->view().peer_states();
  for (int global_rank = 0; global_rank < std::ssize(world); ++global_rank) {
    const int rank = world[global_rank];
    RankStatus& status = statuses[rank];
    if (const auto reply = replies_.extract(rank)) {
      status = std::move(reply.mapped());
      status.presence = RankStatus::Presence::Answered;
    } else if (gone.contains(rank)) {
      status.presence = RankStatus::Presence::Gone;
    }
    status.global_rank = global_rank;
    status.name = job_->name(rank, global_rank);
  }
  survey_id_ = 0;
  return statuses;
}

void Monitor::serve(Seconds limit, const std::function<bool()>& done) {
  for (Stopwatch waited; !stopping_ && !done() && waited.elapsed() < limit;) {
    std::unique_lock lock(mutex_);
    if (inbox_.empty() && !stopping_) {
      wakeup_.wait_for(lock, std::min(kTick, limit - waited.elapsed()));
    }
    const auto messages = std::exchange(inbox_, {});
    lock.unlock();
    for (const auto& [sender, message] : messages) {
      try {
        handle(sender, decode<Message>(message));
      } catch (const Malformed& error) {
        log(Level::Debug, cat("dropped a message of job rank ", sender, ": ", error.what()));
      }
    }
  }
}

void Monitor::handle(int sender, Message message) {
  if (const auto* request = std::get_if<Request>(&message)) {
    if (request->seeks_deadlocks) {
      last_deadlock_survey_ = Clock::now();
    }
    job_->view().send(sender, encode<Message>(Reply{request->id, own_status(*request)}));
  } else if (auto* reply = std::get_if<Reply>(&message);
             reply != nullptr && reply->id == survey_id_) {
    replies_[sender] = std::move(reply->status);
  } else if (const auto* verdict = std::get_if<Verdict>(&message)) {
    on_verdict(*verdict);
  } else if (const auto* shares = std::get_if<WaitShares>(&message)) {
    slow_ranks_.on_shares(sender, *shares);
  } else if (const auto* lateness = std::get_if<Lateness>(&message)) {
    slow_ranks_.on_lateness(sender, *lateness);
  }
}

RankStatus Monitor::own_status(const Request& request) {
  RankStatus status = activity_->status(request.wants_proof);
  if (status.is_blocked && !job_->settings().checks) {
    status.is_blocked = false;  // a collective may then finish without some of its ranks
    status.why_not_blocked = "runs with UCC_SAFE_CHECKS=0";
  }
  status.namings = activity_->namings(request.names);
  if (!recent_totals_.empty()) {
    const auto& [time, totals] = recent_totals_.front();
    const double seconds = std::max<Seconds>(Clock::now() - time, kTick).count();
    status.calls_per_second = (status.calls - totals.calls) / seconds;
    status.bytes_per_second = (status.bytes - totals.bytes) / seconds;
  }
  if (request.wants_stack) {
    if (Clock::now() - last_stack_.first > kStackReuseTime) {
      last_stack_.second = clip(program_hooks.describe_stacks(), kLongestStack);
      last_stack_.first = Clock::now();
    }
    status.stack = last_stack_.second;
  }
  return status;
}

}  // namespace ucc_safe
