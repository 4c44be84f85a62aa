// Decides when a call that makes no progress has failed, and which ranks caused that.
#pragma once

#include "runtime/group_membership.h"

namespace ucc_safe {

// A lost rank often shows first as an engine error. Such an error waits this long for the failure
// detector to name the rank.
inline constexpr Seconds kDiagnosisTime = 700ms;

// Used only by the thread that drives the group.
class Watchdog {
 public:
  // `membership` is null for a group of one.
  Watchdog(const GroupInfo& group_info, GroupMembership* membership);

  // Call every few milliseconds while no call makes progress. Returns whether inspect() could find
  // anything new, so that many idle messages cost nothing.
  bool has_news(bool calls_have_changed);
  // Takes the calls in progress, and a `queued` one whose timeout counts too. Returns a cause if
  // the group must fail.
  std::optional<Failure> inspect(std::vector<Call*> calls, Call* queued = nullptr);

  // For how long a call in progress has made none.
  Seconds stalled_for(const Call& call);

  // From now on every message is timed, since the group waits for it.
  void begin_close() { is_closing_ = true; }

  // After this the group polls no engine, and inspect() soon fails it.
  void note_engine_error(std::string engine_error);
  bool has_engine_error() const { return since_engine_error_.has_value(); }

 private:
  std::optional<Failure> find_loss(const std::vector<Call*>& calls);
  std::optional<Failure> find_stall(const std::vector<Call*>& calls);
  // Returns nullopt until the Monitor has surveyed the job.
  std::optional<Failure> explain_stall(const Call& call);
  Failure blame_peers(const Call& call) const;

  const GroupInfo& group_info_;
  GroupMembership* membership_;
  Seconds stall_warning_ = kForever;
  Stopwatch clock_;
  Seconds quiet_until_{};  // the next deadline, on clock_
  std::uint64_t events_seen_ = 0;
  bool is_closing_ = false;
  std::optional<CallLog::Ticket> blocked_call_;
  Stopwatch since_loss_;
  std::optional<Stopwatch> since_engine_error_;
  std::string engine_error_;
  std::optional<CallLog::Ticket> explained_call_;
  std::future<Failure> explanation_;
  Stopwatch since_request_;
  bool warned_ = false;
};

// Describes a wait for `call`, but for its duration and its members.
Wait wait_for(const Call& call, const GroupInfo& group_info, const GroupMembership& membership);

// Prefixes `cause` with the name of `call`. A mismatch or a timeout already names its own call.
Failure failure_of(const std::string& call, Failure cause);

}  // namespace ucc_safe
