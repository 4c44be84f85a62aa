// Which members of one group are gone, and which calls that dooms.
#pragma once

#include "bootstrap/job.h"
#include "common/call.h"

namespace ucc_safe {

// A group's page on its job's board. For one thread at a time.
class GroupMembership {
 public:
  // `members` are the party's numbers in the job; `calls` counts this rank's collectives.
  GroupMembership(std::shared_ptr<Job> job, GroupId group, GroupInfo group_info,
                  std::vector<int> members, MembershipView::CallCount calls);
  GroupMembership(const GroupMembership&) = delete;
  GroupMembership& operator=(const GroupMembership&) = delete;
  ~GroupMembership();

  const std::shared_ptr<Job>& job() const { return job_; }
  GroupId group() const { return group_; }
  const std::vector<int>& members() const { return members_; }
  std::string name(int rank) const { return job_->name(members_[rank], group_info_.ranks[rank]); }

  void announce_leave(const LeaveNotice& leave_notice) {
    job_->view().announce_leave(group_, leave_notice);
  }

  bool is_absent(int rank);
  bool all_others_left();
  // The earliest absence that is no clean departure.
  std::optional<Failure> first_loss();
  // Why `call` cannot finish, if someone that it needs is gone.
  std::optional<Failure> obstacle(const Call& call);
  // The same for a group that is still being made.
  std::optional<Failure> obstacle_to_start();
  // A member that has destroyed the default group will not come, even if its monitor still runs.
  std::optional<Failure> leaver_of_job() const;
  // The earliest absence of any kind.
  std::optional<Failure> first_absence();

 private:
  struct PeerLoss {
    enum class Kind : std::uint8_t {
      Left,    // cleanly, after so many calls
      Died,    // perhaps with its work done: messages between the others go on
      Broken,  // anything else; it ends all calls
    };

    int rank = 0;
    Kind kind = Kind::Left;
    std::uint64_t calls = 0;
    bool is_root_cause = false;  // as opposed to a mere departure or another's error passed on
    std::uint64_t order = 0;
    Failure cause;
  };

  const std::vector<PeerLoss>& losses();
  PeerLoss assess(int rank, const MembershipView::Ordered<PeerState>* peer_state,
                  const MembershipView::Ordered<LeaveNotice>* leave_notice, bool first) const;
  std::optional<Failure> blame(const std::function<bool(const PeerLoss&)>& matters);

  const std::shared_ptr<Job> job_;
  const GroupId group_;
  const GroupInfo group_info_;
  const std::vector<int> members_;
  std::uint64_t version_ = 0;
  std::vector<PeerLoss> losses_;  // the most telling first
};

}  // namespace ucc_safe
