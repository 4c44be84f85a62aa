// Lets all members give up an engine together.
#pragma once

#include <stdexcept>

#include "bootstrap/rendezvous.h"

namespace ucc_safe {

// what() says who declined and why.
struct Declined : std::runtime_error {
  Declined(std::vector<int> members, const std::string& reason)
      : std::runtime_error(reason), members(std::move(members)) {}

  std::vector<int> members;  // ranks in the group
};

// A member that cannot go on answers the next round with decline(), wherever the others are, and
// that round throws the same Declined on everyone. So all stay in step.
class Vote {
 public:
  explicit Vote(Rendezvous& rendezvous) : rendezvous_(rendezvous) {}

  const Party& party() const { return rendezvous_.party(); }

  std::vector<std::string> exchange(const std::string& payload);
  void agree() { exchange(""); }
  bool any(bool own);

  // A member that merely waited in vain is quoted only if nobody knows better.
  [[noreturn]] void decline(const std::string& reason, bool merely_waited);

  // Runs `steps`, whose last is a round. If they fail here, this declines and throws their error.
  void take_part(const std::function<void()>& steps);

 private:
  struct Ballot;
  std::vector<std::string> cast(const Ballot& ballot);

  Rendezvous& rendezvous_;
};

}  // namespace ucc_safe
