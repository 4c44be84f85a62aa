#include "runtime/group.h"

#include "common/doorbell.h"
#include "diagnostics/report.h"
#include "runtime/progress.h"

namespace ucc_safe {
namespace {

constexpr auto kSupervisionInterval = 10ms;
constexpr Seconds kPatienceAtClose = 5s;
// After so long, the rank that this one waits for may itself be waiting to connect to it.
constexpr Seconds kStalled = 1s;

Failure aborted_by(const Party& party, std::string_view deed) {
  const int self = party.own_global_rank();
  return {Failure::Kind::Aborted, {self}, cat("rank ", self, " ", deed)};
}

}  // namespace

Group::Machinery::Machinery(const Party& party, Route given, bool checks)
    : route(std::move(given)), collectives(party, route, checks), mailbox(party, route) {}

Group::Group(Party party, Route route, std::unique_ptr<Attendance> attendance, CallCount calls)
    : party_(std::move(party)),
      id_(attendance ? attendance->group() : 0),
      members_(attendance ? attendance->members() : std::vector<int>()),
      calls_made_(std::move(calls)),
      will_ring_(route.wide.engine->traits().rings),
      job_(attendance ? attendance->job() : nullptr),
      attendance_(std::move(attendance)),
      supervisor_(party_, attendance_.get()) {
  if (!route.islands.empty()) {
    status_.engines.push_back(route.near.name);
  }
  status_.engines.push_back(route.wide.name);
  status_.declined = route.declined;
  machinery_ =
      std::make_unique<Machinery>(party_, std::move(route), !job_ || job_->settings().checks);
}

void Group::refuse_if_forked() const {
  if (forked()) {
    throw Error(Failure::Kind::Other, {party_.own_global_rank()},
                cat("group \"", party_.name, "\" belongs to rank ", party_.own_global_rank(),
                    ", and cannot be used in a forked child of it"));
  }
}

void Group::enqueue(const CallPtr& call) {
  refuse_if_forked();
  const std::scoped_lock lock(inbox_mutex_);
  add_to_inbox(call);
}

void Group::add_to_inbox(const CallPtr& call) {
  call->number_ = call->is_message() ? ++messages_made_ : ++*calls_made_;
  call->group_ = this;
  call->ticket_ = History::instance().record(party_.name, call->number_, call->signature);
  inbox_.push_back(call);
  ++unsettled_;
  if (call->polls) {
    ++polling_;
  }
  has_mail_ = true;
}

void Group::submit(const CallPtr& call, bool eager) {
  enqueue(call);
  start(*call, eager);
}

bool Group::submit_launched(const CallPtr& message) {
  refuse_if_forked();
  const auto comes_first = [&](const CallPtr& other) {
    const Call::Envelope& envelope = other->envelope;
    return other->signature.kind == message->signature.kind && envelope.tag == 0 &&
           !envelope.launched &&
           (envelope.peer == message->envelope.peer || envelope.peer == Call::kAnyPeer);
  };
  {
    const std::scoped_lock driving(drive_mutex_);
    const std::scoped_lock posting(inbox_mutex_);
    if (std::ranges::any_of(inbox_, comes_first) ||
        (machinery_ && std::ranges::any_of(machinery_->mailbox.pending(), [&](const auto& entry) {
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
    Doorbell::own().ring();  // its driver may be asleep
  }
  eager = eager || party_.size() == 1;
  // A message gets its first step here, since its maker usually waits for it at once.
  const bool steps = eager || call.is_message();
  if (steps && unsettled_ == 1) {
    while (poll() && eager && !call.done()) {
    }
  }
  if (!call.done()) {
    Progress::instance().attend(shared_from_this(), !steps);
  }
}

void Group::hurry(const Call& call) {
  while (!call.done() && unsettled_ == 1 && poll()) {
  }
  if (!call.done()) {
    Progress::instance().attend(shared_from_this(), true);
  }
}

void Group::run(const CallPtr& call, const Watch& watch) {
  enqueue(call);
  wait(*call, kForever, watch);
}

bool Group::wait(Call& call, Seconds limit, const Watch& watch) {
  if (call.done()) {
    return true;
  }
  refuse_if_forked();
  call.demand();
  return drive([&] { return call.done(); }, limit, watch);
}

template <typename Done>
bool Group::drive(Done done, Seconds limit, const Watch& watch) {
  struct Turn {
    explicit Turn(Group& group) : group(group) { ++group.drivers_; }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    // NOLINTNEXTLINE(bugprone-exception-escape): calls that nobody drives would hang for ever
    ~Turn() {
      if (--group.drivers_ == 0 && group.busy()) {
        Progress::instance().attend(group.shared_from_this(), false);
      }
    }
    Group& group;
  };
  try {
    std::optional<Turn> turn(std::in_place, *this);
    Backoff backoff(Backoff::Role::Caller);
    Stopwatch waited;
    for (Seconds next_watch = kWatchInterval;;) {
      const bool advanced = poll();
      if (done()) {
        return true;
      }
      const Seconds elapsed = waited.elapsed();
      if (elapsed >= limit) {
        return false;
      }
      advanced ? backoff.reset() : backoff.pause(will_ring() && limit - elapsed > kWatchInterval);
      if (elapsed >= next_watch) {
        next_watch = elapsed + kWatchInterval;
        turn.reset();  // a signal handler may take long, or wait for a future
        watch();
        turn.emplace(*this);
      }
    }
  } catch (const Interrupted&) {
    interrupt();
    throw;
  }
}

bool Group::poll() {
  std::vector<CallPtr> settled;
  bool advanced = false;
  {
    const std::scoped_lock lock(drive_mutex_);
    advanced = advance();
    if (advanced) {
      since_advance_.reset();
      quiet_for_.store({}, std::memory_order_relaxed);
    } else if (busy() && !failure_) {
      supervise();
    }
    if (settled_.empty()) {
      return advanced;
    }
    settled.swap(settled_);
  }
  Doorbell::own().ring();  // another thread may be waiting for one of them
  for (CallPtr& call : settled) {
    Call& settled_call = *call;
    settled_call.on_settled(std::move(call));
  }
  return true;
}

bool Group::advance() try {
  bool advanced = has_mail_;
  if (advanced) {
    admit();
  }
  if (failure_ || supervisor_.suspects()) {
    return advanced;
  }
  advanced |= advance_collective();
  Mailbox& mailbox = machinery_->mailbox;
  const bool check_due = mail_check_due_ && mail_check_due_.exchange(false);
  if ((check_due || !mailbox.empty()) && mailbox.poll(quiet_for_.load() > kStalled)) {
    advanced = true;
    for (CallPtr& call : mailbox.take_finished()) {
      ++(mailbox.is_near(call->envelope.peer) ? near_calls_ : wide_calls_);
      arrivals_.push_back(std::move(call));  // where a failure would find it
    }
    for (; !arrivals_.empty(); arrivals_.pop_front()) {
      arrivals_.front()->on_received();
      settle(std::move(arrivals_.front()));
    }
  }
  return advanced;
} catch (const EngineError& error) {
  supervisor_.suspect(cat(status_.engines.back(), ": ", error.what()));
  return false;
} catch (const std::exception& error) {
  end_calls(failure_on(party_.own_global_rank(), error), true);
  return true;
}

void Group::admit() {
  std::optional<Failure> ordered;
  {
    const std::scoped_lock lock(inbox_mutex_);
    has_mail_ = false;
    ordered = std::exchange(ordered_failure_, std::nullopt);
    std::ranges::move(inbox_, std::back_inserter(arrivals_));
    inbox_.clear();
  }
  if (failure_ || ordered) {
    end_calls(failure_ ? *failure_ : *ordered, !failure_);
  }
  while (!arrivals_.empty()) {
    CallPtr call = std::move(arrivals_.front());
    arrivals_.pop_front();
    call->is_message() ? machinery_->mailbox.post(std::move(call))
                       : queue_.push_back(std::move(call));
  }
}

bool Group::advance_collective() {
  if (queue_.empty()) {
    return false;
  }
  Call& call = *queue_.front();
  Task& running = machinery_->running;
  if (!running) {
    machinery_->collectives.begin_call(call.number());
    running = call.run(machinery_->collectives);
  }
  if (!running.step()) {
    return false;
  }
  call.moved = true;
  if (running.done()) {
    running = {};
    ++calls_finished_;
    ++wide_calls_;
    near_calls_ += machinery_->collectives.used_two_levels() ? 1 : 0;
    settle(std::move(queue_.front()));
    queue_.pop_front();
  }
  return true;
}

void Group::supervise() {
  const auto now = Clock::now();
  if (now < next_supervision_) {
    return;
  }
  next_supervision_ = now + kSupervisionInterval;
  if (!since_advance_) {
    since_advance_.emplace();
  }
  quiet_for_ = since_advance_->elapsed(now);
  if (quiet_for_.load() > kStalled) {
    mail_check_due_ = true;
  }
  std::vector<Call*> calls;
  if (!queue_.empty()) {
    calls.push_back(queue_.front().get());
  }
  for (const auto& [number, message] : machinery_->mailbox.pending()) {
    calls.push_back(message.get());
  }
  if (const auto cause = supervisor_.inspect(calls)) {
    end_calls(*cause, true);
  }
}

void Group::end_calls(const Failure& cause, bool tell_others) {
  failure_ = cause;
  if (tell_others && attendance_) {  // before they see its engine vanish
    attendance_->depart({calls_finished_, true, cause});
  }
  std::vector<CallPtr> ended(queue_.begin(), queue_.end());
  if (machinery_) {
    for (const auto& [number, message] : machinery_->mailbox.pending()) {
      ended.push_back(message);
    }
    std::ranges::move(machinery_->mailbox.take_finished(), std::back_inserter(ended));
    if (machinery_->running && machinery_->route.wide.engine->traits().exposes) {
      leak(queue_.front());
      leak(std::move(machinery_));
    }
    machinery_.reset();
  }
  std::ranges::move(arrivals_, std::back_inserter(ended));
  queue_.clear();
  arrivals_.clear();
  for (CallPtr& call : ended) {
    call->failure_ = failure_of(name_call(*call, party_), cause);
    if (&call == ended.data()) {
      report({error_name(cause.kind), call->failure_->message, "", cause.ranks, false});
    }
    settle(std::move(call));
  }
}

void Group::settle(CallPtr call) {
  if (!call->failure_) {
    History::instance().finish(call->ticket_);
  }
  call->on_settling();
  if (call->polls) {
    --polling_;
  }
  --unsettled_;
  call->done_.store(true, std::memory_order_release);
  settled_.push_back(std::move(call));
}

void Group::fail(const Failure& cause) {
  if (forked()) {
    return;
  }
  {
    const std::scoped_lock lock(inbox_mutex_);
    ordered_failure_ = ordered_failure_.value_or(cause);
    has_mail_ = true;
  }
  poll();
}

void Group::abort() { fail(aborted_by(party_, "aborted the group")); }

Failure Group::destroyed() const { return aborted_by(party_, "has destroyed the group"); }

void Group::interrupt() {
  fail(aborted_by(party_, "was interrupted by a signal, and aborted the group"));
}

void Group::close(const std::string& remark, const Watch& watch) {
  if (forked() || closing_.exchange(true)) {
    return;
  }
  std::exception_ptr interrupted;
  try {
    drive([&] { return !busy() || quiet_for_.load() > kPatienceAtClose; }, kForever, watch);
  } catch (const Interrupted&) {
    interrupted = std::current_exception();
  }
  std::unique_ptr<Attendance> attendance;
  Route route;
  {
    const std::scoped_lock lock(drive_mutex_);
    if (!failure_ && (busy() || supervisor_.suspects())) {
      end_calls(
          aborted_by(party_,
                     "destroyed the group, and so aborted calls that could not finish" + remark),
          true);
    }
    const Departure departure{calls_finished_, failure_.has_value(),
                              failure_.value_or(Failure{Failure::Kind::Other, {}, remark}), true};
    if (!failure_) {
      route = std::move(machinery_->route);
      end_calls(destroyed(), false);
    }
    if (attendance_) {
      attendance_->depart(departure);
    }
    attendance = std::move(attendance_);
    const std::scoped_lock inbox_lock(inbox_mutex_);
    job_.reset();
  }
  poll();  // hands on what has settled
  if (route.wide.engine && route.wide.engine->traits().lingers) {
    route.lingerers.push_back(std::move(route.wide.engine));
  }
  if (attendance && !route.lingerers.empty()) {
    Progress::instance().linger(std::move(route.lingerers), std::move(attendance));
  }
  if (interrupted) {
    std::rethrow_exception(interrupted);
  }
}

Group::Status Group::status() {
  refuse_if_forked();
  const std::scoped_lock lock(drive_mutex_);
  Status status = status_;
  status.calls[status.engines.front()] = near_calls_;
  status.calls[status.engines.back()] = wide_calls_;
  status.failure = failure_ || !attendance_ ? failure_ : attendance_->first_loss();
  return status;
}

bool Group::others_are_absent() {
  const std::scoped_lock lock(drive_mutex_);
  for (int rank = 0; attendance_ && rank < party_.size(); ++rank) {
    if (rank != party_.rank && !attendance_->is_absent(rank)) {
      return false;
    }
  }
  return true;
}

void Group::set_direct_path(DirectPath* path) {
  const std::scoped_lock lock(drive_mutex_);
  if (machinery_) {
    machinery_->mailbox.set_direct_path(path);
  }
}

void Group::check_mail() {
  mail_check_due_ = true;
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
