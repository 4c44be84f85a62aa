// What torch expects of a backend whose group fails: its abort hooks, and a Flight Recorder dump.
#pragma once

#include <map>

#include "runtime/group.h"

namespace ucc_safe {

// The hooks of one group. They run once, soon after this rank learns that the group has failed or
// lost a rank, even if it has no call pending. Thread-safe.
class FailureHooks {
 public:
  static std::shared_ptr<FailureHooks> watch(const std::shared_ptr<Group>& group);

  // Runs the hooks that are due, or waits for the thread that does. They may take the GIL.
  static void run_due();
  // At exit: no hook starts after this.
  static void finish();

  void set(std::int64_t id, std::function<void()> hook);  // null removes it
  // A group that its user destroys has not failed.
  void stop_watching() { is_stopped_ = true; }

 private:
  void run();

  std::weak_ptr<Group> group_;
  std::atomic<bool> is_stopped_{false};
  bool has_run_ = false;  // only run_due() may touch it
  std::mutex mutex_;
  std::map<std::int64_t, std::function<void()>> hooks_;
};

}  // namespace ucc_safe
