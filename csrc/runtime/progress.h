// The one thread of a process that drives calls while nobody waits for them.
#pragma once

#include <condition_variable>
#include <mutex>
#include <vector>

#include "runtime/reaper.h"

namespace ucc_safe {

class Group;

// It takes one bounded step of each group in turn, so no group can block another, and it never
// takes the GIL. Any thread may call.
class Progress {
 public:
  static Progress& instance() { return per_process<Progress>(); }
  static bool on_its_thread();
  // Does nothing if the thread is running. Throws std::system_error.
  void start();

  // Drives `group` until it is idle or someone waits on it. Unless `urgent`, that may start a
  // millisecond late, which saves a wake-up when the caller is about to wait.
  void schedule(std::shared_ptr<Group> group, bool urgent);

  // A receiver may be waiting to connect to this rank in any group, while this rank waits for it in
  // another. This has all groups answer.
  void decline_requests();

  // Keeps polling the engines of a group that this rank has left.
  void drain(Drainables engines, std::unique_ptr<GroupMembership> membership);

  // At exit: gives lingering engines a moment, and leaves no thread inside their libraries.
  void stop_draining() { reaper_.stop(); }

 private:
  enum class State : std::uint8_t { Working, Dozing, Asleep };

  void run();
  void wake(bool urgent);  // needs mutex_

  std::mutex mutex_;
  std::condition_variable wakeup_;
  bool is_started_ = false;
  State state_ = State::Working;
  std::vector<std::shared_ptr<Group>> groups_;
  bool scheduled_lately_ = false;
  std::atomic<bool> must_decline_requests_{false};
  Reaper reaper_;
};

}  // namespace ucc_safe
