// Lets all ranks of a group reject an engine together.
#pragma once

#include <stdexcept>

#include "bootstrap/rendezvous.h"

namespace ucc_safe {

// what() says who declined and why.
struct Declined : std::runtime_error {
  Declined(std::vector<int> members, const std::string& summary, std::string own_reason)
      : std::runtime_error(summary),
        members(std::move(members)),
        own_reason(std::move(own_reason)) {}

  std::vector<int> members;  // group ranks that declined
  std::string own_reason;    // empty unless this rank is one of them
};

// A vote reports a timeout only if no rank has a more specific error.
struct SetupTimeout : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A rank that fails declines in the next round, whichever round that is, and that round throws
// Declined on every rank. This keeps the ranks in step.
class Vote {
 public:
  explicit Vote(Rendezvous& rendezvous) : rendezvous_(rendezvous) {}

  const GroupInfo& group_info() const { return rendezvous_.group_info(); }

  std::vector<std::string> exchange(const std::string& payload);
  void agree() { exchange(""); }
  bool any(bool own);

  // Runs `steps`, which must end with a round. If they throw anything but Error or Declined, this
  // rank declines.
  void run(const std::function<void()>& steps);

 private:
  struct Ballot;
  std::vector<std::string> cast(const Ballot& ballot);

  Rendezvous& rendezvous_;
};

}  // namespace ucc_safe
