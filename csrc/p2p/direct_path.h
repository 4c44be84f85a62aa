// A way for a message's data to go from one GPU to another, past the mailbox.
#pragma once

#include "common/call.h"

namespace ucc_safe {

// The thread that drives the group calls these, so none may block.
class DirectPath {
 public:
  // Identifies this rank's GPU, or is 0 if it cannot use the path. Two ranks on one GPU cannot.
  virtual std::uint64_t device() const = 0;
  // `receiver` is connecting to this rank.
  virtual void accept(int receiver) = 0;
  // Connects if need be, launches the message and clears its `held`. For each peer and direction,
  // both ends get their messages in the same order.
  virtual void carry(CallPtr message) = 0;

 protected:
  ~DirectPath() = default;
};

}  // namespace ucc_safe
