// The end of an engine whose teardown needs its peers.
#pragma once

#include <list>
#include <mutex>

#include "engines/engine.h"
#include "runtime/group_membership.h"

namespace ucc_safe {

// An engine is polled until all members have left its group, and then released on a thread of its
// own, since that blocks until they poll too. If a member is lost instead, it is dropped
// unreleased. Any thread may call.
class Reaper {
 public:
  void add(Drainables engines, std::unique_ptr<GroupMembership> membership);
  void poll();
  bool empty() const;
  void stop();

 private:
  struct Entry {
    std::unique_ptr<GroupMembership> membership;
    Drainables engines;
    bool is_drained = false;
  };

  void reap();

  mutable std::mutex mutex_;
  std::list<Entry> entries_;
  bool reaping_ = false;
  bool stopped_ = false;
};

}  // namespace ucc_safe
