// What the ranks of a job announce to each other. All ranks here are job ranks.
#pragma once

#include <variant>

#include "common/codec.h"
#include "common/error.h"
#include "common/hash.h"

namespace ucc_safe {

using GroupId = std::uint64_t;

// A rank has left a group.
struct LeaveNotice {
  std::uint64_t calls = 0;  // collectives that it finished in the group
  bool failed = false;
  Failure failure;      // after a clean leave, only an optional remark in `message`
  bool closed = false;  // it destroyed the group; after a failure, sent in a second notice
  void fields(auto& io) { io(calls, failed, failure, closed); }
};

// A rank is waiting for its `calls` in a group, and will make no more.
struct ClosingNotice {
  std::uint64_t calls = 0;
  void fields(auto& io) { io(calls); }
};

// A default group is shrinking, so ranks that are creating a subgroup of it must stop waiting.
struct ShrinkNotice {
  Failure cause;
  void fields(auto& io) { io(cause); }
};

// Asks all ranks to back the shrink of a group. Their answers are about id().
struct ShrinkProposal {
  GroupId group = 0;
  std::vector<int> survivors;
  void fields(auto& io) { io(group, survivors); }
  std::uint64_t id() const { return checksum(encode(*this)); }
};

struct ShrinkAnswer {
  bool backs = false;
  void fields(auto& io) { io(backs); }
};

// The port of the store for a job that is shrinking.
struct StoreAddress {
  std::uint64_t attempt = 0;  // hash of the survivors and the number of shrinks so far
  std::uint16_t port = 0;
  void fields(auto& io) { io(attempt, port); }
};

// A string is an encoded message of a higher layer.
using Notice = std::variant<LeaveNotice, ClosingNotice, ShrinkNotice, ShrinkProposal, ShrinkAnswer,
                            StoreAddress, std::string>;

}  // namespace ucc_safe
