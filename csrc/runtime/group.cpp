#include "runtime/group.h"

#include "common/doorbell.h"
#include "common/failure_listener.h"
#include "common/scope_exit.h"
#include "diagnostics/report.h"
#include "runtime/progress.h"

namespace ucc_safe {
namespace {

constexpr Clock::duration kWatchdogInterval = 10ms;
constexpr Clock::duration kLongestWatchdogInterval = 400ms;
constexpr Seconds kCloseTimeout = 5s;
constexpr Seconds kCallbacksAtClose = 30s;  // one may be waiting for the thread that closes
// After this long, the rank that we wait for may itself be waiting for us to accept a connection.
constexpr Seconds kStalled = 1s;

Failure aborted_by(const GroupInfo& group_info, std::string_view action) {
  const int self = group_info.own_global_rank();
  return {Failure::Kind::Aborted, {self}, cat("rank ", self, " ", action)};
}

void locate(Call& call) {
  program_hooks.locate(call.origin);
  call.origin.is_located.store(true, std::memory_order_release);
}

}  // namespace

Group::ActiveState::ActiveState(const GroupInfo& group_info, Topology given, bool checks)
    : topology(std::move(given)),
      guard(group_info, topology, checks),
      matcher(group_info, topology) {}

Group::Group(GroupInfo group_info, Topology topology, std::unique_ptr<GroupMembership> membership)
    : group_info_(std::move(group_info)),
      id_(membership ? membership->group() : 0),
      name_digest_(checksum(group_info_.name)),
      job_ranks_(membership ? membership->job_ranks() : std::vector<int>()),
      will_ring_(topology.inter_node.engine->traits().notifies),
      activity_(membership ? membership->monitor()->activity() : nullptr),
      job_(membership ? membership->job() : nullptr),
      membership_(std::move(membership)),
      watchdog_(group_info_, membership_.get()) {
  if (!topology.nodes.empty()) {
    status_.engines.push_back(topology.intra_node.name);
  }
  status_.engines.push_back(topology.inter_node.name);
  status_.transports = topology.inter_node.engine->transports();
  status_.declined = topology.declined;
  active_ = std::make_unique<ActiveState>(group_info_, std::move(topology),
                                          !job_ || job_->settings().checks);
  if (membership_) {
    activity_->add(*this);
    membership_->end_setup();
  }
}

Group::~Group() {
  if (membership_) {
    activity_->remove(*this);
  }
}

void Group::refuse_if_forked() const {
  if (forked()) {
    throw Error(Failure::Kind::Other, {group_info_.own_global_rank()},
                cat("group \"", group_info_.name, "\" belongs to rank ",
                    group_info_.own_global_rank(), ", and cannot be used in a forked child of it"));
  }
}

void Group::note_origin(Call& call, bool caller_waits) {
  refuse_if_forked();
  call.futures = futures_;
  if (!caller_waits) {
    call.wait_timer_.note_caller();
  }
  program_hooks.label(call.origin);
  if (!call.is_message()) {
    call.origin.callback = PendingFutures::current();
    call.origin.depth = PendingFutures::depth();
    call.callback_calls =
        call.origin.depth > 0 ? ++futures_->callback_calls : futures_->callback_calls.load();
    call.may_race = call.origin.depth == 0 && !futures_->empty();
  }
  if (!caller_waits || call.may_race || call.is_message()) {
    locate(call);
  }
}

void Group::enqueue(const CallPtr& call) {
  const std::scoped_lock lock(inbox_mutex_);
  add_to_inbox(call);
}

void Group::add_to_inbox(const CallPtr& call) {
  call->number_ = call->is_message() ? ++messages_made_ : ++calls_made_;
  call->group_ = this;
  call->ticket_ = CallLog::instance().record(group_info_.name, id_, call->number_, call->signature);
  inbox_.push_back(call);
  ++incomplete_;
  if (call->polls) {
    ++polling_;
  }
  has_input_ = true;
}

void Group::submit(const CallPtr& call, bool eager) {
  // A group of one may have no job, and so no progress thread yet. Most of its calls need none.
  if (group_info_.size() == 1 && (call->is_message() || call->polls || busy())) {
    Progress::instance().start();
  }
  note_origin(*call, false);
  enqueue(call);
  start(*call, eager);
}

bool Group::submit_launched(const CallPtr& message) {
  note_origin(*message, false);
  const auto comes_first = [&](const CallPtr& other) {
    const Call::Envelope& envelope = other->envelope;
    return other->signature.kind == message->signature.kind && envelope.tag == 0 &&
           !envelope.launched &&
           (envelope.peer == message->envelope.peer || envelope.peer == Call::kAnyPeer);
  };
  {
    const std::scoped_lock lock(drive_mutex_, inbox_mutex_);
    if (std::ranges::any_of(inbox_, comes_first) ||
        (active_ && std::ranges::any_of(active_->matcher.pending(), [&](const auto& entry) {
           return comes_first(entry.second);
         }))) {
      return false;
    }
    add_to_inbox(message);
  }
  start(*message, true);
  return true;
}

void Group::start(const Call& call, bool eager) {
  if (driven()) {
    Doorbell::own().ring();  // the driving thread may be asleep
  }
  eager = eager || group_info_.size() == 1;
  // Start a send or recv on this thread, since the caller usually waits for it at once.
  const bool steps = eager || call.is_message();
  if (steps && (incomplete_ == 1 || group_info_.size() == 1)) {
    while (poll() && eager && !call.done()) {
    }
  }
  if (!call.done()) {
    Progress::instance().schedule(shared_from_this(), !steps);
  }
}

void Group::hurry(const Call& call, Seconds spin) {
  if (call.done() || forked()) {
    return;
  }
  Backoff backoff(Backoff::Role::Caller);
  for (Stopwatch waited; !call.done() && incomplete_ == 1;) {
    if (!poll()) {
      if (waited.elapsed() >= spin) {
        break;
      }
      backoff.pause(false);
    }
  }
  if (!call.done()) {
    Progress::instance().schedule(shared_from_this(), true);
  }
}

void Group::run(const CallPtr& call, const CancelCheck& cancel_check) {
  note_origin(*call, true);
  enqueue(call);
  if (const CallOrigin& origin = call->origin; !origin.is_located) {
    // A signal handler may make calls that wait behind this one.
    const auto locate_once = [&] { origin.is_located ? void() : locate(*call); };
    drive(
        call.get(), [&] { return call->done() || origin.is_requested; }, kForever,
        [&] {
          locate_once();
          cancel_check();
        });
    call->done() ? void() : locate_once();
  }
  wait(*call, kForever, cancel_check);
}

bool Group::wait(Call& call, Seconds limit, const CancelCheck& cancel_check) {
  if (call.done()) {
    return true;
  }
  refuse_if_forked();
  call.note_polled();
  if (drive(&call, [&] { return call.done(); }, limit, cancel_check)) {
    return true;
  }
  call.wait_timer_.note_unblocked();
  return false;
}

template <typename Done>
bool Group::drive(Call* awaited, Done done, Seconds limit, const CancelCheck& cancel_check) {
  const auto stop_driving = [this] {
    if (--drivers_ == 0 && busy()) {
      Progress::instance().schedule(shared_from_this(), false);
    }
  };
  try {
    ++drivers_;
    std::optional<ScopeExit<decltype(stop_driving)>> driver(stop_driving);
    Backoff backoff(Backoff::Role::Caller);
    std::optional<BlockedThread> blocked;
    if (awaited != nullptr) {
      awaited->wait_timer_.note_blocked();
    }
    Stopwatch waited;
    for (Seconds next_check = kCancelCheckInterval;;) {
      const bool advanced = poll();
      if (done()) {
        return true;
      }
      const Seconds elapsed = waited.elapsed();
      if (elapsed >= limit) {
        return false;
      }
      advanced ? backoff.reset()
               : backoff.pause(will_ring() && limit - elapsed > kCancelCheckInterval);
      if (elapsed >= next_check) {
        next_check = elapsed + kCancelCheckInterval;
        driver.reset();  // a signal handler may take long, or wait for a future
        cancel_check();
        ++drivers_;
        driver.emplace(stop_driving);
        if (awaited != nullptr) {
          check_for_deadlock(*awaited, limit != kForever, blocked);
        }
      }
    }
  } catch (const Interrupted& interrupted) {
    interrupt(interrupted.remark);
    throw;
  }
}

void Group::check_for_deadlock(const Call& call, bool expires,
                               std::optional<BlockedThread>& blocked) {
  if (!activity_ || forked()) {
    return;
  }
  if (!blocked) {
    const std::scoped_lock lock(drive_mutex_);
    if (membership_) {
      blocked.emplace(activity_, wait_for(call, group_info_, *membership_),
                      expires || call.timeout <= kShortTimeout);
    }
  } else if (const auto deadlock = blocked->check(); deadlock && !call.done()) {
    fail(*deadlock);
  }
}

bool Group::poll() {
  std::vector<CallPtr> completed;
  bool advanced = false;
  {
    const std::scoped_lock lock(drive_mutex_);
    advanced = advance();
    if (advanced) {
      since_progress_.reset();
    } else if (busy() && !failure_) {
      run_watchdog();
    }
    if (completed_.empty()) {
      return advanced;
    }
    completed.swap(completed_);
  }
  Doorbell::own().ring();  // another thread may be waiting for one of them
  for (CallPtr& call : completed) {
    Call& completed_call = *call;
    completed_call.on_completed(std::move(call));
  }
  return true;
}

bool Group::advance() try {
  bool advanced = has_input_;
  if (advanced) {
    admit();
  }
  if (failure_ || watchdog_.has_engine_error()) {
    return advanced;
  }
  advanced |= advance_collective();
  P2PMatcher& matcher = active_->matcher;
  const bool check_due = request_poll_due_ && request_poll_due_.exchange(false);
  if ((check_due || !matcher.empty()) &&
      matcher.poll(check_due && declines_requests_.exchange(false))) {
    advanced = true;
    for (CallPtr& call : matcher.take_finished()) {
      ++(matcher.is_on_same_node(call->envelope.peer) ? intra_node_calls_ : inter_node_calls_);
      // Kept here so that end_calls() finds it if on_received() throws.
      arrivals_.push_back(std::move(call));
    }
    for (; !arrivals_.empty(); arrivals_.pop_front()) {
      arrivals_.front()->on_received();
      complete(std::move(arrivals_.front()));
    }
  }
  return advanced;
} catch (const EngineError& error) {
  watchdog_.note_engine_error(cat(status_.engines.back(), ": ", error.what()));
  return false;
} catch (const std::exception& error) {
  end_calls(failure_on(group_info_.own_global_rank(), error), true);
  return true;
}

void Group::admit() {
  std::optional<Failure> requested;
  {
    const std::scoped_lock lock(inbox_mutex_);
    has_input_ = false;
    requested = std::exchange(requested_failure_, std::nullopt);
    std::ranges::move(inbox_, std::back_inserter(arrivals_));
    inbox_.clear();
  }
  if (failure_ || requested) {
    end_calls(failure_ ? *failure_ : *requested, !failure_);
  }
  while (!arrivals_.empty()) {
    CallPtr call = std::move(arrivals_.front());
    arrivals_.pop_front();
    call->is_message() ? active_->matcher.post(std::move(call)) : queue_.push_back(std::move(call));
  }
}

bool Group::advance_collective() {
  if (queue_.empty()) {
    return false;
  }
  Call& call = *queue_.front();
  Task& running = active_->running;
  if (!running) {
    active_->guard.begin_call(call);
    running = call.run(active_->guard);
  }
  call.before_step();
  try {
    if (!running.step()) {
      return false;
    }
  } catch (const Refusal& refusal) {
    call.failure_ = refusal.failure();
    call.failure_->message = cat(name_call(call, group_info_), " is refused: ", refusal.what());
    CallLog::instance().finish(call.ticket_);
  }
  call.made_progress = true;
  if (running.done()) {
    running = {};
    ++calls_finished_;
    ++inter_node_calls_;
    intra_node_calls_ += active_->guard.was_hierarchical() ? 1 : 0;
    complete(std::move(queue_.front()));
    queue_.pop_front();
  }
  return true;
}

void Group::run_watchdog() {
  const auto now = Clock::now();
  if (now < next_watchdog_run_) {
    return;
  }
  if (Call* first = queue_.empty() ? nullptr : queue_.front().get();
      first != nullptr && first->is_awaited(now) && first->signature.device == DeviceKind::Cpu) {
    first->wait_timer_.note_held_up(now);
  }
  const bool calls_have_changed = !since_progress_;
  if (calls_have_changed) {
    since_progress_.emplace();
  }
  const Seconds stalled = since_progress_->elapsed(now);
  if (stalled > kStalled && membership_ && membership_->job()->has_devices()) {
    Progress::instance().decline_requests();
  }
  if (close_is_hurried_ && stalled > kCloseTimeout && should_give_up()) {
    has_given_up_ = true;
  }
  if (watchdog_.has_news(calls_have_changed)) {
    if (const auto cause = watchdog_.inspect(calls_in_progress(), most_urgent_queued())) {
      end_calls(*cause, true);
    }
  }
  // With very many calls, look less often.
  next_watchdog_run_ =
      now + std::clamp(20 * (Clock::now() - now), kWatchdogInterval, kLongestWatchdogInterval);
}

std::vector<Call*> Group::calls_in_progress() const {
  std::vector<Call*> calls;
  if (!queue_.empty()) {
    calls.push_back(queue_.front().get());
  }
  for (const auto& [number, message] : active_->matcher.pending()) {
    calls.push_back(message.get());
  }
  return calls;
}

// A call such as monitored_barrier() must keep its short timeout behind a stalled call.
Call* Group::most_urgent_queued() const {
  const auto found = std::ranges::min_element(queue_, {}, [](auto& call) { return call->timeout; });
  if (found == queue_.begin()) {
    return nullptr;
  }
  (*found)->made_progress |= queue_.front()->made_progress || !queue_.front()->stalled_since_;
  return found->get();
}

bool Group::should_give_up() {
  return close_is_hurried_ == true || !membership_ ||
         std::ranges::all_of(calls_in_progress(), [&](const Call* call) {
           return membership_->is_blocked_by_closing(*call);
         });
}

void Group::end_calls(const Failure& cause, bool tell_others) {
  failure_ = cause;
  if (tell_others) {
    notify_failure();
  }
  if (tell_others && membership_) {  // before they see this rank's engine close
    membership_->announce_leave({calls_finished_, true, cause});
  }
  std::vector<CallPtr> ended(queue_.begin(), queue_.end());
  if (active_) {
    for (const auto& [number, message] : active_->matcher.pending()) {
      ended.push_back(message);
    }
    std::ranges::move(active_->matcher.take_finished(), std::back_inserter(ended));
    if (active_->running && active_->topology.inter_node.engine->traits().remote_access) {
      leak(queue_.front());
      leak(std::move(active_));
    }
    if (active_ && active_->topology.inter_node.engine &&
        active_->topology.inter_node.engine->traits().needs_drain) {
      active_->running = {};
      failed_engines_.push_back(std::move(active_->topology.inter_node.engine));
    }
    active_.reset();
  }
  std::ranges::move(arrivals_, std::back_inserter(ended));
  queue_.clear();
  arrivals_.clear();
  for (CallPtr& call : ended) {
    call->failure_ = failure_of(name_call(*call, group_info_), cause);
    if (&call == ended.data()) {
      report({error_name(cause.kind), call->failure_->message, "", cause.ranks, false});
    }
    complete(std::move(call));
  }
}

void Group::complete(CallPtr call) {
  if (!call->failure_) {
    CallLog::instance().finish(call->ticket_);
  }
  if (!call->failure_ && activity_) {
    const auto [since, worked] = call->wait_timer_.result();
    activity_->pace.add_call(call->bytes + call->envelope.data.size(), since, worked);
  }
  call->on_completing();
  if (call->polls) {
    --polling_;
  }
  --incomplete_;
  call->done_.store(true, std::memory_order_release);
  completed_.push_back(std::move(call));
}

void Group::fail(const Failure& cause) {
  if (forked()) {
    return;
  }
  {
    const std::scoped_lock lock(inbox_mutex_);
    requested_failure_ = requested_failure_.value_or(cause);
    has_input_ = true;
  }
  poll();
}

void Group::abort(const std::string& remark) {
  ++aborts_;
  fail(aborted_by(group_info_, "aborted the group" + remark));
}

std::function<bool()> Group::watch_for_end() {
  return [self = shared_from_this(), aborts = aborts(), was_closing = closing_.load()] {
    return self->aborts_ != aborts || self->closing_ != was_closing;
  };
}

Failure Group::destroyed() const { return aborted_by(group_info_, "has destroyed the group"); }

void Group::interrupt(const std::string& remark) {
  fail(aborted_by(group_info_, "was interrupted by a signal, and aborted the group" + remark));
}

void Group::begin_close(bool is_hurried) {
  if (forked()) {
    return;
  }
  const std::scoped_lock lock(drive_mutex_);
  if (!close_is_hurried_ && busy() && membership_) {
    membership_->announce_closing(calls_made());
  }
  close_is_hurried_ = is_hurried || close_is_hurried_.value_or(false);
  watchdog_.begin_close();
}

bool Group::awaits_callbacks() {
  const std::scoped_lock lock(drive_mutex_);
  return close_is_hurried_ != true && !failure_ && PendingFutures::depth() == 0;
}

// The deadlock detector needs to know which call a thread waits for. Calls that only ranks that are
// closing too could finish are left to should_give_up().
CallPtr Group::call_to_await() {
  const std::scoped_lock lock(drive_mutex_);
  if (!active_ || !membership_ || (queue_.empty() && active_->matcher.empty())) {
    return nullptr;
  }
  const CallPtr& call =
      queue_.empty() ? active_->matcher.pending().begin()->second : queue_.front();
  return membership_->is_blocked_by_closing(*call) ? nullptr : call;
}

void Group::await_idle(const CancelCheck& cancel_check) {
  const auto is_idle = [&] { return !busy() || has_given_up_; };
  for (poll(); !is_idle();) {
    const CallPtr call = call_to_await();
    drive(call.get(), [&] { return is_idle() || (call && call->done()); }, kForever, cancel_check);
  }
}

void Group::finish_calls(const CancelCheck& cancel_check) {
  await_idle(cancel_check);
  if (awaits_callbacks()) {  // they may make more calls
    const auto are_over = [&] { return (futures_->empty() && !busy()) || has_given_up_; };
    drive(nullptr, are_over, kCallbacksAtClose, cancel_check);
    await_idle(cancel_check);
  }
}

void Group::close(const std::string& remark, const CancelCheck& cancel_check) {
  if (forked() || closing_.exchange(true)) {
    return;
  }
  begin_close(false);
  std::exception_ptr interrupted;
  try {
    finish_calls(cancel_check);
  } catch (const Interrupted&) {
    interrupted = std::current_exception();
  }
  if (activity_) {
    activity_->remove(*this);
  }
  std::unique_ptr<GroupMembership> membership;
  Topology topology;
  Drainables failed_engines;
  {
    const std::scoped_lock lock(drive_mutex_);
    if (!failure_ && (busy() || watchdog_.has_engine_error())) {
      end_calls(
          aborted_by(group_info_,
                     "destroyed the group, and so aborted calls that could not finish" + remark),
          true);
    }
    const LeaveNotice leave_notice{calls_finished_, failure_.has_value(),
                                   failure_.value_or(Failure{Failure::Kind::Other, {}, remark}),
                                   true};
    if (!failure_) {
      topology = std::move(active_->topology);
      end_calls(destroyed(), false);
    }
    if (membership_) {
      membership_->announce_leave(leave_notice);
    }
    membership = std::move(membership_);
    failed_engines = std::move(failed_engines_);
    const std::scoped_lock inbox_lock(inbox_mutex_);
    job_.reset();
  }
  poll();  // runs on_completed() for the calls that ended above
  if (topology.inter_node.engine && topology.inter_node.engine->traits().needs_drain) {
    topology.drainables.push_back(std::move(topology.inter_node.engine));
  }
  if (membership && !topology.drainables.empty()) {
    Progress::instance().drain(std::move(topology.drainables), std::move(membership));
  }
  if (!failed_engines.empty()) {
    Progress::instance().drain(std::move(failed_engines), nullptr);
  }
  if (interrupted) {
    std::rethrow_exception(interrupted);
  }
}

Group::Status Group::status() {
  refuse_if_forked();
  const std::scoped_lock lock(drive_mutex_);
  Status status = status_;
  status.calls[status.engines.front()] = intra_node_calls_;
  status.calls[status.engines.back()] = inter_node_calls_;
  status.failure = failure_ || !membership_ ? failure_ : membership_->first_loss();
  for (const int slow : membership_ ? membership_->monitor()->slow_ranks() : std::vector<int>()) {
    if (contains(job_ranks_, slow)) {
      status.slow.push_back(group_info_.ranks[index_of(job_ranks_, slow)]);
    }
  }
  return status;
}

bool Group::others_are_absent() {
  const std::scoped_lock lock(drive_mutex_);
  for (int rank = 0; membership_ && rank < group_info_.size(); ++rank) {
    if (rank != group_info_.rank && !membership_->is_absent(rank)) {
      return false;
    }
  }
  return true;
}

void Group::set_direct_path(DirectPath* path) {
  const std::scoped_lock lock(drive_mutex_);
  uses_device_ = true;
  if (active_) {
    active_->matcher.set_direct_path(path);
  }
}

void Group::poll_requests(bool is_stalled) {
  if (is_stalled) {
    declines_requests_ = true;
  }
  request_poll_due_ = true;
  if (!busy()) {
    poll();
  }
}

std::shared_ptr<Job> Group::job() const {
  refuse_if_forked();
  const std::scoped_lock lock(inbox_mutex_);
  return job_;
}

}  // namespace ucc_safe
