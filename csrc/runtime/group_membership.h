// Tracks which ranks of a group have died or left, and which calls cannot finish as a result.
#pragma once

#include "bootstrap/job.h"
#include "runtime/monitor.h"

namespace ucc_safe {

// `all_reduce (call 5) of group "tp"`
std::string name_call(CallKind kind, std::uint64_t number, const GroupInfo& group_info);
inline std::string name_call(const Call& call, const GroupInfo& group_info) {
  return name_call(call.signature.kind, call.number(), group_info);
}

// Registers the group with its job's MembershipView while it exists. Used by one thread at a time.
class GroupMembership {
 public:
  // `job_ranks` has the job rank of each group rank.
  GroupMembership(std::shared_ptr<Job> job, GroupId group, GroupInfo group_info,
                  std::vector<int> job_ranks, Seconds setup_timeout);
  GroupMembership(const GroupMembership&) = delete;
  GroupMembership& operator=(const GroupMembership&) = delete;
  ~GroupMembership();

  const std::shared_ptr<Job>& job() const { return job_; }
  const std::shared_ptr<Monitor>& monitor() const { return monitor_; }
  GroupId group() const { return group_; }
  const std::vector<int>& job_ranks() const { return job_ranks_; }
  std::string name(int rank) const { return job_->name(job_ranks_[rank], group_info_.ranks[rank]); }

  void announce_leave(LeaveNotice leave_notice);

  void announce_closing(std::uint64_t calls) {
    job_->view().announce(group_, ClosingNotice{calls});
  }
  // Whether `call` needs a call that will never be made, because its rank is closing the group too.
  bool is_blocked_by_closing(const Call& call);

  bool is_absent(int rank);
  bool all_others_left();
  // The first loss of a rank, not counting ranks that left cleanly.
  std::optional<Failure> first_loss();
  // Why `call` cannot finish, if a rank that it needs is gone.
  std::optional<Failure> loss_blocking(const Call& call);
  // The same for the creation of the group, or else why that is hopeless. The creating thread must
  // keep calling this, and counts as blocked until end_setup().
  std::optional<Failure> loss_blocking_setup();
  void end_setup() { creator_.reset(); }
  // The job ranks of the members that have not left or been lost.
  std::vector<int> present_members();
  // A rank that has destroyed the default group will never join, even if its process lives on.
  std::optional<Failure> first_to_leave_job() const;
  // Like first_loss(), but counts ranks that left cleanly too.
  std::optional<Failure> first_loss_or_leave();

 private:
  struct PeerLoss {
    enum class Kind : std::uint8_t {
      Left,    // cleanly, after `calls` collectives
      Died,    // perhaps after doing its part, so messages between other ranks go on
      Broken,  // anything else; fails all calls
    };

    int rank = 0;
    Kind kind = Kind::Left;
    std::uint64_t calls = 0;
    bool is_root_cause = false;  // false for a plain leave, or for another rank's error passed on
    std::uint64_t order = 0;
    Failure cause;
  };

  const std::vector<PeerLoss>& losses();
  PeerLoss assess(int rank, const Ordered<PeerState>* peer_state,
                  const Ordered<LeaveNotice>* leave_notice, bool first) const;
  std::optional<Failure> blame(const std::function<bool(const PeerLoss&)>& matters);

  const std::shared_ptr<Job> job_;
  const std::shared_ptr<Monitor> monitor_;
  const GroupId group_;
  const GroupInfo group_info_;
  const std::vector<int> job_ranks_;
  std::uint64_t version_ = 0;
  std::vector<PeerLoss> losses_;  // root causes first, then by arrival
  Stopwatch age_;
  std::optional<BlockedThread> creator_;
  const Seconds setup_timeout_;
};

}  // namespace ucc_safe
