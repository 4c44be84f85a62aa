// Lets all members give up an engine together.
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

  std::vector<int> members;  // ranks in the group
  std::string own_reason;    // empty unless this rank is one of them
};

// A member that merely waited in vain is quoted only if nobody knows better.
struct SelfTestTimeout : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A member that cannot go on declines in the next round, wherever the others are, and that round
// throws Declined on everyone. So all stay in step.
class Vote {
 public:
  explicit Vote(Rendezvous& rendezvous) : rendezvous_(rendezvous) {}

  const GroupInfo& group_info() const { return rendezvous_.group_info(); }

  std::vector<std::string> exchange(const std::string& payload);
  void agree() { exchange(""); }
  bool any(bool own);

  // Runs `steps`, whose last is a round. If they fail here, other than with an Error, it declines.
  void take_part(const std::function<void()>& steps);

 private:
  struct Ballot;
  std::vector<std::string> cast(const Ballot& ballot);

  Rendezvous& rendezvous_;
};

}  // namespace ucc_safe
