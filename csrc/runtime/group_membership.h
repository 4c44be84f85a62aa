// Which members of one group are gone, and which calls that dooms.
#pragma once

#include "bootstrap/job.h"
#include "common/call.h"

namespace ucc_safe {

// A group's page on its job's board. For one thread at a time.
class Attendance {
 public:
  // `members` are the party's numbers in the job; `calls` counts this rank's collectives.
  Attendance(std::shared_ptr<Job> job, GroupId group, Party party, std::vector<int> members,
             Board::CallCount calls);
  Attendance(const Attendance&) = delete;
  Attendance& operator=(const Attendance&) = delete;
  ~Attendance();

  const std::shared_ptr<Job>& job() const { return job_; }
  GroupId group() const { return group_; }
  const std::vector<int>& members() const { return members_; }
  std::string name(int rank) const { return job_->name(members_[rank], party_.ranks[rank]); }

  void depart(const Departure& departure) { job_->board().depart(group_, departure); }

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
  struct Absence {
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

  const std::vector<Absence>& absences();
  Absence assess(int rank, const Board::Dated<Fate>* fate, const Board::Dated<Departure>* departure,
                 bool first) const;
  std::optional<Failure> blame(const std::function<bool(const Absence&)>& matters);

  const std::shared_ptr<Job> job_;
  const GroupId group_;
  const Party party_;
  const std::vector<int> members_;
  std::uint64_t edition_ = 0;
  std::vector<Absence> absences_;  // the most telling first
};

}  // namespace ucc_safe
