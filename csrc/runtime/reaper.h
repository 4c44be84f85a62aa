// Releases the network engines of groups that this rank has left.
#pragma once

#include <list>
#include <mutex>

#include "engines/engine.h"
#include "runtime/group_membership.h"

namespace ucc_safe {

// A healthy engine may still hold this rank's last bytes, so it is polled until all ranks have left
// its group or one is lost. Each is then released on a pool thread of its own. Thread-safe.
class Reaper {
 public:
  // Without a `membership`, the engines have failed, and are released without being polled.
  void add(Drainables engines, std::unique_ptr<GroupMembership> membership);
  void poll();
  bool empty() const;
  void stop();

 private:
  struct Entry {
    std::unique_ptr<GroupMembership> membership;
    Drainables engines;
  };

  bool try_release(Entry& entry);

  mutable std::mutex mutex_;
  std::list<Entry> entries_;
  std::atomic<int> releasing_{0};
  bool stopped_ = false;
};

}  // namespace ucc_safe
