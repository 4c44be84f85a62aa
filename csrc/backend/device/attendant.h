// The threads that talk to a device. The progress thread cannot, since any such call may block.
#pragma once

#include <c10/core/Device.h>

#include <atomic>
#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>

namespace ucc_safe {

// Polls each job until it returns true. Any thread may call.
class Attendant {
 public:
  using Job = std::function<bool()>;  // must not throw

  // For copies and for waiting on events.
  static Attendant& copier(c10::Device device) { return find(device, false); }
  // A job runs only when no earlier one of another owner is left: kernels of two communicators
  // that are launched in different orders can deadlock. Whatever a job awaits rings the Doorbell.
  static Attendant& launcher(c10::Device device) { return find(device, true); }
  // At exit: no job starts after this.
  static void stop_all();

  Attendant(c10::Device device, bool ordered);
  void post(Job job, const void* owner = nullptr);
  // For a job, while it is polled: no nap comes before its next poll.
  void stay_awake() { stays_awake_ = true; }

 private:
  using Jobs = std::list<std::pair<Job, const void*>>;

  static Attendant& find(c10::Device device, bool ordered);
  void run();
  void await_mail();
  bool poll(Jobs& jobs) const;

  const c10::Device device_;
  const bool ordered_;
  std::atomic<bool> has_mail_{false};
  std::atomic<bool> stopped_{false};
  std::timed_mutex polling_;
  bool stays_awake_ = false;  // for its own thread

  std::mutex mutex_;
  std::condition_variable posted_;
  Jobs inbox_;
};

}  // namespace ucc_safe
