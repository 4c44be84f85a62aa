// The backend's entry point for device tensors.
#pragma once

#include "device/device_message.h"

namespace ucc_safe {

// Does nothing until the first device tensor, which fixes the device. Thread-safe; call without the
// GIL.
class DeviceDispatch {
 public:
  struct Status {
    std::string device_type;
    std::vector<std::string> engines;
  };

  DeviceDispatch(std::shared_ptr<Group> group, StorePtr store, VendorOptions options);
  DeviceDispatch(const DeviceDispatch&) = delete;
  DeviceDispatch& operator=(const DeviceDispatch&) = delete;
  ~DeviceDispatch();

  bool is_open() const { return is_open_ && !group_->forked(); }
  const VendorOptions& options() const { return options_; }

  // Raises a known failure even from an async call, since the caller may wait with
  // torch.cuda.synchronize(), which cannot raise it.
  WorkPtr post(TensorOps ops, const Request& request);
  WorkPtr post_barrier(const Request& request);  // only if is_open()
  // For `device_id=`. All ranks must call it.
  void connect(c10::Device device, Seconds timeout);

  // The underlying torch backend, on the group's device or else the current one. If `connects` is
  // set and the group has run no collective there, all ranks must call it.
  c10::intrusive_ptr<c10d::Backend> vendor_backend(bool connects, Seconds timeout);
  // That backend, or null unless it is connected on this device.
  c10::intrusive_ptr<c10d::Backend> connected_backend(c10::DeviceIndex index) const;
  // Notes that other code will launch kernels on the communicator.
  void lend_communicator() { context_->has_untracked_kernels = true; }

  // Captured messages must be launched together, or they can deadlock.
  bool is_capturing() const;
  void start_batch();
  void end_batch();

  // Adds the device's counts and declined engines to `status`. Returns nullopt if no device is in
  // use.
  std::optional<Status> describe(Group::Status& status) const;

  // Call before Group::close().
  void close(const CancelCheck& cancel_check);

 private:
  const ContextPtr& open(c10::Device device, std::string_view call);
  void refuse_after_failure(c10::Device device, const TensorOps& ops);
  WorkPtr launch(const ContextPtr& context, TensorOps ops, const Request& request);

  const std::shared_ptr<Group> group_;
  const VendorOptions options_;

  std::mutex mutex_;
  StorePtr store_;                             // null once closed
  std::shared_ptr<VendorBackend> own_vendor_;  // only in a group of one, created on request

  // Set once, under the mutex.
  ContextPtr context_;
  std::optional<DeviceDirectPath> direct_path_;
  std::atomic<bool> is_open_{false};

  std::optional<TensorOps> batch_;  // for the thread that captures
};

}  // namespace ucc_safe
