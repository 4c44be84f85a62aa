// Decides when a call that is not moving has failed, and who is to blame.
#pragma once

#include "runtime/group_membership.h"

namespace ucc_safe {

// A lost rank often shows first as an engine's error, so that waits this long for the monitor.
inline constexpr Seconds kDiagnosisTime = 700ms;

// For the thread that drives the group.
class Watchdog {
 public:
  // A group of one has no attendance.
  Watchdog(const GroupInfo& group_info, GroupMembership* membership);

  // Call every few milliseconds with the calls in progress. Gives the cause if the group must fail.
  std::optional<Failure> inspect(const std::vector<Call*>& calls);

  // Nothing is polled after this, and inspect() soon ends the group.
  void suspect(std::string engine_trouble);
  bool suspects() const { return since_trouble_.has_value(); }

 private:
  std::optional<Failure> find_obstacle(const std::vector<Call*>& calls);
  std::optional<Failure> find_stall(const std::vector<Call*>& calls);
  // Nothing until the other ranks have answered, or have had their time to.
  std::optional<Failure> query_peers(const Call& call);
  Failure explain_stall(const Call& call, const std::map<int, StatusReply>& replies) const;
  std::vector<int> awaited_by(const Call& call) const;

  const GroupInfo& group_info_;
  GroupMembership* membership_;
  Seconds stall_warning_ = kForever;
  std::optional<CallLog::Ticket> obstructed_;
  Stopwatch since_obstacle_;
  std::optional<Stopwatch> since_trouble_;
  std::string engine_trouble_;
  std::optional<Stopwatch> since_request_;
  StatusRequest request_;
  bool warned_ = false;
};

// `all_reduce (call 5) of group "tp"`
std::string name_call(CallKind kind, std::uint64_t number, const GroupInfo& group_info);
inline std::string name_call(const Call& call, const GroupInfo& group_info) {
  return name_call(call.signature.kind, call.number(), group_info);
}

// A mismatch or a timeout describes its own call. Other causes are told for the `call` at hand.
Failure failure_of(const std::string& call, Failure cause);

}  // namespace ucc_safe
