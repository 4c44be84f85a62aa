// Watches the calls that have been launched, and keeps their garbage from the program if they fail.
#pragma once

#include <condition_variable>

#include "device/device_assert.h"
#include "device/device_context.h"

namespace ucc_safe {

// An aborted NCCL kernel ends normally and passes garbage on, also to other ranks. So when a group
// fails, one of three things happens:
//
// - None of its kernels is unfinished: its communicators are aborted, and the device stays usable.
// - By default, the device is stopped with an assert, so that nothing can be read from it. If that
//   has no effect within a few seconds, the process ends.
// - With UCC_SAFE_KEEP_GPU, or after the user's own abort, the callers get an exception. Once the
//   other ranks have had time for the same, all communicators on the device are aborted.
//
// One thread asks the devices what has landed, which can block. Another makes the decisions, and
// calls neither a device nor Python. Any thread may call.
class DeviceWatchdog {
 public:
  static DeviceWatchdog& instance() { return per_process<DeviceWatchdog>(); }

  // Why the device has been stopped.
  std::optional<Failure> stop_of(c10::Device device);
  // Until it is closed or has failed.
  void add(const std::shared_ptr<DeviceContext>& context);

  // For Ctrl-C in a wait of torch's own.
  void interrupt_busy_groups();
  // At exit. After it, no thread of ours calls a device that works.
  void close_all(const CancelCheck& cancel_check);

 private:
  using Contexts = std::vector<std::shared_ptr<DeviceContext>>;

  struct Device {
    std::shared_ptr<const DeviceAssert> device_assert;
    std::optional<Failure> stop;
  };

  Contexts contexts();
  Contexts await_contexts();
  // Takes those that match off the list.
  Contexts take(const std::function<bool(const DeviceContext&)>& matches);
  void poll_devices();
  void run_watchdog();
  void handle(const std::shared_ptr<DeviceContext>& context, const Failure& cause);
  void stop_device(const Contexts& contexts, const Failure& cause);

  std::mutex mutex_;
  std::condition_variable added_;
  Contexts contexts_;
  std::unordered_map<c10::Device, Device> devices_;
  std::once_flag started_;
  std::timed_mutex polling_;
};

}  // namespace ucc_safe
