// Lets a message's data go straight from one GPU to another, instead of through the P2PMatcher.
#pragma once

#include "common/call.h"

namespace ucc_safe {

// Called by the thread that drives the group, so no method may block.
class DirectPath {
 public:
  // Identifies this rank's GPU, or is 0 if it cannot use the path. Two ranks that share a GPU
  // cannot use it with each other.
  virtual std::uint64_t device() const = 0;
  // Sets up this end of a connection that `receiver` has requested.
  virtual void accept(int receiver) = 0;
  // Connects if necessary, launches the message and clears its `awaits_launch`. For each peer and
  // direction, both ends call this in the same order.
  virtual void carry(CallPtr message) = 0;

 protected:
  ~DirectPath() = default;
};

}  // namespace ucc_safe
