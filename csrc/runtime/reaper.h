// Releases engines whose teardown needs their peers.
#pragma once

#include <list>
#include <mutex>

#include "engines/engine.h"
#include "runtime/group_membership.h"

namespace ucc_safe {

// An engine is polled until all ranks have left its group. It is then released on a pool thread,
// because that blocks until the peers poll too. If a rank is lost instead, the engine is dropped
// without release(). Thread-safe.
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
