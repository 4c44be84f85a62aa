// Messages between two ranks of a UCC team.
#pragma once

#include <unordered_map>

#include "engines/network_engine.h"
#include "engines/ucc/context.h"

namespace ucc_safe::ucc {

// A message is a tagged broadcast on an active set of two, so its cost does not depend on the size
// of the team. UCC connects lazily, and may report success over a link that never connected. So
// the first message in each direction comes with a known word, which the receiver checks.
class Messages {
 public:
  Messages(Context& context, GroupInfo group_info);

  Task transfer(const Step& step);

 private:
  struct Link {
    bool has_sent = false;
    bool has_received = false;
    std::uint64_t word = 0;  // from the peer
  };

  Context& context_;
  const GroupInfo group_info_;
  const std::uint64_t own_word_;
  std::unordered_map<int, Link> links_;  // by peer, for those in use
};

}  // namespace ucc_safe::ucc
