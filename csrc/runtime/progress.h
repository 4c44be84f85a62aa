// The progress thread, one per process. It drives groups while no thread waits for their calls.
#pragma once

#include <condition_variable>
#include <mutex>
#include <vector>

#include "runtime/reaper.h"

namespace ucc_safe {

class Group;

// It polls each group in turn for a bounded time, so no group can block another. It never takes the
// GIL. Thread-safe.
class Progress {
 public:
  static Progress& instance() { return per_process<Progress>(); }
  static bool on_its_thread();
  // Does nothing if the thread is running. Throws std::system_error.
  void start();

  // Drives `group` until it is idle or a thread waits on it. Unless `urgent`, that may start a
  // millisecond late, which saves a wake-up when the caller is about to wait.
  void schedule(std::shared_ptr<Group> group, bool urgent);

  // Makes all groups answer their requests to connect. This breaks the deadlock in which a receiver
  // waits for this rank in one group while this rank waits for it in another.
  void decline_requests();

  // Hands the engines of a group that this rank has left to the Reaper.
  void drain(Drainables engines, std::unique_ptr<GroupMembership> membership);

  // At exit: waits briefly for engines to drain, and then stops calling into their libraries.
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
