// A backend's way to its device.
#pragma once

#include <torch/csrc/distributed/c10d/Store.hpp>

#include "backend/tensor_call.h"
#include "core/group.h"

namespace ucc_safe {

class Lane;

// Costs nothing until the first device tensor, which chooses the device. Any thread may call,
// without the GIL.
class DeviceDispatch {
 public:
  struct Status {
    std::string device_type;
    std::vector<std::string> engines;
  };

  TensorCallPtr make_call(Steps steps, int tag, const std::shared_ptr<Group>& group,
                          const c10::intrusive_ptr<c10d::Store>& store);
  // As on NCCL, it also waits for the current stream and for the group's calls on the device. Null
  // if no device is in use.
  TensorCallPtr make_barrier();

  // Captured messages must be launched together, or they can deadlock.
  bool is_capturing() const;
  void start_batch();
  void end_batch();

  // Adds to `status`. Nothing if no device is in use.
  std::optional<Status> describe(Group::Status& status) const;

  // Before the group's own close.
  void close(const Watch& watch);
  ~DeviceDispatch();

  // At exit: before the groups are closed, and after.
  static void close_all(const Watch& watch);
  static void stop_threads();

 private:
  std::once_flag opening_;
  std::atomic<bool> is_open_{false};
  std::shared_ptr<Lane> lane_;
  std::optional<Steps> batch_;  // for the thread that captures
};

}  // namespace ucc_safe
