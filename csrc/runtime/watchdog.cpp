#include "runtime/watchdog.h"

namespace ucc_safe {
namespace {

// A rank that has done its part may exit before its last bytes arrive, and the reason why a rank
// left may arrive just after the news that it did.
constexpr Seconds kGrace = 200ms;
constexpr Seconds kLongestDiagnosis = 5s;
constexpr Seconds kLongestSurvey = 10s;

}  // namespace

Wait wait_for(const Call& call, const GroupInfo& group_info, const GroupMembership& membership) {
  Wait wait;
  wait.kind = !call.is_message()                      ? Wait::Kind::Collective
              : call.signature.kind == CallKind::Send ? Wait::Kind::Send
                                                      : Wait::Kind::Recv;
  wait.group = membership.group();
  wait.size = group_info.size();
  wait.number = call.number();
  if (call.is_message() && call.envelope.peer != Call::kAnyPeer) {
    wait.peer = membership.job_ranks()[call.envelope.peer];
  }
  wait.tag = call.envelope.tag;
  wait.call = name_call(call, group_info);
  wait.place = call.origin.is_located ? call.origin.text() : " at an unknown line";
  return wait;
}

Failure failure_of(const std::string& call, Failure cause) {
  if (cause.kind != Failure::Kind::Mismatch && cause.kind != Failure::Kind::Timeout) {
    cause.message = cat(call, " cannot finish: ", cause.message);
  }
  return cause;
}

Watchdog::Watchdog(const GroupInfo& group_info, GroupMembership* membership)
    : group_info_(group_info), membership_(membership) {
  if (membership != nullptr) {
    stall_warning_ = membership->job()->settings().stall_warning;
  }
}

void Watchdog::note_engine_error(std::string engine_error) {
  engine_error_ = std::move(engine_error);
  since_engine_error_.emplace();
}

bool Watchdog::has_news(bool calls_have_changed) {
  const std::uint64_t events = Call::demands_ + (is_closing_ ? 1 : 0) +
                               (has_engine_error() ? 1 : 0) +
                               (membership_ != nullptr ? membership_->job()->view().version() : 0);
  const bool is_due = clock_.elapsed() >= quiet_until_;
  return std::exchange(events_seen_, events) != events || is_due || calls_have_changed;
}

Seconds Watchdog::stalled_for(const Call& call) {
  return call.made_progress || !call.stalled_since_ ? 0s : clock_.elapsed() - *call.stalled_since_;
}

std::optional<Failure> Watchdog::inspect(std::vector<Call*> calls, Call* queued) {
  quiet_until_ = {};
  if (auto loss = find_loss(calls)) {
    return since_loss_.elapsed() >= kGrace ? loss : std::nullopt;
  }
  blocked_call_.reset();
  if (!since_engine_error_) {
    if (queued != nullptr) {
      calls.push_back(queued);
    }
    return find_stall(calls);
  }
  // A link that the detector dials again will soon be up, or else name a rank. Between hosts, that
  // may be another rank's link.
  const Job* job = membership_ != nullptr ? membership_->job().get() : nullptr;
  const bool may_redial =
      job != nullptr && (job->spans_hosts() || !job->view().detector().connected());
  if (since_engine_error_->elapsed() < (may_redial ? kLongestDiagnosis : kDiagnosisTime)) {
    return std::nullopt;
  }
  // Even a rank that finished the collective and left cleanly may have lost its last bytes.
  const bool needs_all = membership_ != nullptr && !std::ranges::all_of(calls, &Call::is_message);
  if (auto peer_loss = needs_all ? membership_->first_loss_or_leave() : std::nullopt) {
    peer_loss->message += cat("\n  Then the engine failed: ", engine_error_);
    return peer_loss;
  }
  const int self = group_info_.own_global_rank();
  return Failure{
      Failure::Kind::Other, {self}, cat("the engine failed on rank ", self, ": ", engine_error_)};
}

std::optional<Failure> Watchdog::find_loss(const std::vector<Call*>& calls) {
  if (membership_ == nullptr) {
    return std::nullopt;
  }
  for (const Call* call : calls) {
    auto loss = membership_->loss_blocking(*call);
    loss = !loss && has_engine_error() ? membership_->first_loss() : loss;
    if (loss) {
      // The grace period restarts for each call.
      if (std::exchange(blocked_call_, call->ticket_) != call->ticket_) {
        since_loss_ = {};
      }
      return loss;
    }
  }
  return std::nullopt;
}

std::optional<Failure> Watchdog::find_stall(const std::vector<Call*>& calls) {
  const Call* overdue = nullptr;
  const Call* slow = nullptr;
  const Seconds now = clock_.elapsed();
  Seconds next_deadline = kForever;
  for (Call* call : calls) {
    if (call->is_message() && !call->is_timed_ && !is_closing_) {
      continue;
    }
    if (std::exchange(call->made_progress, false) || !call->stalled_since_) {
      call->stalled_since_ = now;
    }
    const Seconds stalled = now - *call->stalled_since_;
    for (const Seconds limit : {call->timeout, stall_warning_}) {
      next_deadline =
          limit > stalled ? std::min(next_deadline, now + limit - stalled) : next_deadline;
    }
    overdue = overdue == nullptr && stalled >= call->timeout ? call : overdue;
    slow = slow == nullptr && stalled >= stall_warning_ ? call : slow;
  }
  warned_ = warned_ && slow != nullptr;
  const Call* call = overdue != nullptr ? overdue : warned_ ? nullptr : slow;
  if (call == nullptr) {
    quiet_until_ = next_deadline;
    explained_call_.reset();
    return std::nullopt;
  }
  std::optional<Failure> failure = explain_stall(*call);
  if (failure && call == overdue) {
    failure->message = cat(name_call(*call, group_info_), " reached its timeout after ",
                           call->timeout.count(), " s: ", failure->message);
    return failure;
  }
  if (failure) {
    warned_ = true;
    failure->message = cat(name_call(*call, group_info_), " has waited ", stall_warning_.count(),
                           " s: ", failure->message);
    membership_->monitor()->warn_of_stall(*failure);
  }
  return std::nullopt;
}

std::optional<Failure> Watchdog::explain_stall(const Call& call) {
  if (membership_ == nullptr) {
    return blame_peers(call);
  }
  if (std::exchange(explained_call_, call.ticket_) != call.ticket_) {
    Wait wait = wait_for(call, group_info_, *membership_);
    wait.seconds = stalled_for(call).count();
    wait.members = membership_->present_members();
    explanation_ = membership_->monitor()->explain(std::move(wait));
    since_request_ = {};
  }
  const bool is_ready = explanation_.wait_for(0s) == std::future_status::ready;
  if (!is_ready && since_request_.elapsed() < kLongestSurvey) {
    return std::nullopt;
  }
  explained_call_.reset();
  try {
    return is_ready ? explanation_.get() : blame_peers(call);
  } catch (const std::future_error&) {
    return blame_peers(call);
  }
}

// For when no rank can be asked.
Failure Watchdog::blame_peers(const Call& call) const {
  std::vector<int> ranks = group_info_.ranks;
  if (call.is_message() && call.envelope.peer != Call::kAnyPeer) {
    ranks = {group_info_.ranks[call.envelope.peer]};
  } else if (ranks.size() > 1) {
    std::erase(ranks, group_info_.own_global_rank());
  }
  const char* what_failed = call.signature.kind == CallKind::Send   ? " did not receive it"
                            : call.signature.kind == CallKind::Recv ? " did not send it"
                                                                    : " did not finish the call";
  return {Failure::Kind::Timeout, ranks,
          cat(name_ranks(ranks), what_failed,
              call.is_message() ? cat(" (tag ", call.envelope.tag, ")") : "")};
}

}  // namespace ucc_safe
