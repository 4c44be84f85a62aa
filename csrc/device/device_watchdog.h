// Watches launched calls, and keeps the program from using corrupt results if they fail.
#pragma once

#include <condition_variable>

#include "device/device_assert.h"
#include "device/device_context.h"

namespace ucc_safe {

// An aborted NCCL kernel ends normally with corrupt output, which also reaches other ranks. So when
// a group fails, one of three things happens:
//
// - None of its kernels is unfinished: its communicators are aborted, and the device stays usable.
// - By default, the device is stopped with an assert, so that nothing can be read from it. If that
//   has no effect within a few seconds, the process ends.
// - With UCC_SAFE_KEEP_GPU, or after the user's own abort, the callers get an exception. Once the
//   other ranks have had time for the same, all communicators on the device are aborted.
//
// One thread polls the devices for finished calls, which can block. Another makes the decisions,
// and never calls a device or takes the GIL. Thread-safe.
class DeviceWatchdog {
 public:
  static DeviceWatchdog& instance() { return per_process<DeviceWatchdog>(); }

  // Why the device was stopped, if it was.
  std::optional<Failure> stop_of(c10::Device device);
  // Watches `context` until it is closed or has failed.
  void add(const ContextPtr& context);

  // For Ctrl-C while torch itself is waiting.
  void interrupt_busy_groups();
  // At exit. After this, none of our threads calls a healthy device.
  void close_all(const CancelCheck& cancel_check);

 private:
  using Contexts = std::vector<ContextPtr>;

  struct Device {
    std::shared_ptr<const DeviceAssert> device_assert;
    std::optional<Failure> stop;
  };

  Contexts contexts();
  Contexts await_contexts();
  // Removes and returns the contexts that match.
  Contexts take(const std::function<bool(const DeviceContext&)>& matches);
  void poll_devices();
  void run_watchdog();
  void handle(const ContextPtr& context, const Failure& cause);
  void stop_device(const Contexts& contexts, const Failure& cause);

  std::mutex mutex_;
  std::condition_variable added_;
  Contexts contexts_;
  std::unordered_map<c10::Device, Device> devices_;
  std::once_flag poller_started_;
  std::once_flag timer_started_;
  std::timed_mutex polling_;
};

}  // namespace ucc_safe
