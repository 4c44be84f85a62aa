#include "runtime/watchdog.h"

#include "common/log.h"

namespace ucc_safe {
namespace {

// A rank that has done its part may exit before its last bytes arrive, and the reason why a rank
// left may arrive just after the news that it did.
constexpr Seconds kGrace = 200ms;
constexpr Seconds kLongestDiagnosis = 5s;
constexpr Seconds kReplyTimeout = 1s;
constexpr std::size_t kRanksDetailed = 3;

}  // namespace

std::string name_call(CallKind kind, std::uint64_t number, const GroupInfo& group_info) {
  return cat(call_name(kind), is_message(kind) ? " (message " : " (call ", number, ") of group \"",
             group_info.name, "\"");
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

std::optional<Failure> Watchdog::inspect(const std::vector<Call*>& calls) {
  quiet_until_ = {};
  if (auto loss = find_loss(calls)) {
    return since_loss_.elapsed() >= kGrace ? loss : std::nullopt;
  }
  blocked_call_.reset();
  if (!since_engine_error_) {
    return find_stall(calls);
  }
  // A link that the detector dials again will soon be up, or else name a rank.
  const bool is_redialling =
      membership_ != nullptr && !membership_->job()->view().detector().connected();
  if (since_engine_error_->elapsed() < (is_redialling ? kLongestDiagnosis : kDiagnosisTime)) {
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
    if (call->is_message() && !call->demanded_ && !is_closing_) {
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
    since_request_.reset();
    return std::nullopt;
  }
  std::optional<Failure> failure = query_peers(*call);
  if (failure && call == overdue) {
    failure->message = cat(name_call(*call, group_info_), " reached its timeout after ",
                           call->timeout.count(), " s: ", failure->message);
    return failure;
  }
  if (failure) {
    warned_ = true;
    log(Level::Warning, cat(name_call(*call, group_info_), " has waited ", stall_warning_.count(),
                            " s: ", failure->message));
  }
  return std::nullopt;
}

std::optional<Failure> Watchdog::query_peers(const Call& call) {
  if (membership_ == nullptr) {
    return explain_stall(call, {});
  }
  MembershipView& view = membership_->job()->view();
  StatusRequest request;
  if (!call.is_message()) {
    request.call = call.number();
  } else if (call.envelope.peer != Call::kAnyPeer) {
    request.member = membership_->job_ranks()[call.envelope.peer];
  }
  if (!since_request_ || request != request_) {
    request_ = request;
    since_request_.emplace();
    view.request_status(membership_->group(), request);
  }
  std::map<int, StatusReply> replies;
  bool complete = true;
  const auto answers = view.replies(membership_->group(), request);
  for (const int rank : awaited_by(call)) {
    if (const auto answer = answers.find(membership_->job_ranks()[rank]); answer != answers.end()) {
      replies[rank] = answer->second;
    } else if (rank != group_info_.rank && !membership_->is_absent(rank)) {
      complete = false;
    }
  }
  if (!complete && since_request_->elapsed() < kReplyTimeout) {
    return std::nullopt;
  }
  since_request_.reset();
  return explain_stall(call, replies);
}

std::vector<int> Watchdog::awaited_by(const Call& call) const {
  if (call.is_message() && call.envelope.peer != Call::kAnyPeer) {
    return {call.envelope.peer};
  }
  std::vector<int> ranks;
  for (int rank = 0; rank < group_info_.size(); ++rank) {
    if (rank != group_info_.rank || group_info_.size() == 1) {
      ranks.push_back(rank);
    }
  }
  return ranks;
}

Failure Watchdog::explain_stall(const Call& call, const std::map<int, StatusReply>& replies) const {
  Failure failure{Failure::Kind::Timeout, {}, ""};
  std::string details;
  bool anyone_answered = false;
  for (const int rank : awaited_by(call)) {
    const auto found = replies.find(rank);
    const bool answered = found != replies.end();
    if (!call.is_message() && (answered ? found->second.calls >= call.number()
                                        : membership_ != nullptr && membership_->is_absent(rank))) {
      continue;
    }
    anyone_answered = anyone_answered || answered;
    failure.ranks.push_back(group_info_.ranks[rank]);
    if (failure.ranks.size() > kRanksDetailed || rank == group_info_.rank) {
      continue;
    }
    details += "\n  " + membership_->name(rank);
    if (!answered) {
      details += " does not answer (frozen, or cut off)";
      continue;
    }
    const StatusReply& reply = found->second;
    details +=
        reply.last_call.empty() ? " has made no call yet" : " last called " + reply.last_call;
    details += reply.stack.empty() ? "" : ", and is at\n" + indent(reply.stack, 4);
    details += reply.refusal.empty() ? "" : "\n    Its next call was refused: " + reply.refusal;
  }
  if (failure.ranks.empty()) {
    for (const int rank : awaited_by(call)) {
      failure.ranks.push_back(group_info_.ranks[rank]);
    }
    failure.message =
        cat("all ranks made the call, but no data arrives from ", name_ranks(failure.ranks));
    return failure;
  }
  const char* what_failed = call.signature.kind == CallKind::Send   ? " did not receive it"
                            : call.signature.kind == CallKind::Recv ? " did not send it"
                            : anyone_answered                       ? " did not make the call"
                                                                    : " did not finish the call";
  failure.message = cat(name_ranks(failure.ranks), what_failed,
                        call.is_message() ? cat(" (tag ", call.envelope.tag, ")") : "", details);
  return failure;
}

}  // namespace ucc_safe
