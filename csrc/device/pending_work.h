// Calls that are on a stream, and that the device has not finished.
#pragma once

#include <list>

#include "device/streams.h"
#include "device/vendor_backend.h"
#include "runtime/group.h"
#include "tensors/storage_guard.h"

namespace ucc_safe {

// One such call. Any thread may call.
class PendingWork {
 public:
  // Unless `call` is done, the kernel waits behind a gate that `call` will open.
  PendingWork(const Call& call, CallPtr unfinished_check);

  // One of these ends the launch. The methods that ask for the end need set_end().
  void set_end(std::shared_ptr<const Event> event);
  void set_end(VendorBackend::WorkPtr work);
  void give_up() { is_launched_ = true; }  // what it has left on the stream is unknown

  // These two call the device. has_landed() throws if that or the communicator has failed.
  bool has_finished_on_device() const;
  void block(c10::Stream stream) const;

  // The tensors of a call on one of our streams, until the caller's stream is behind it.
  void hold(std::unique_ptr<StorageGuard> tensors);
  // A message's tensor, which torch has recorded on a stream. It is kept only after a failure.
  void note(const at::Tensor& tensor) { recorded_ = tensor.storage().getWeakStorageImpl(); }
  void allow_resizing();
  void release_tensors();  // may take the GIL

  std::string name(const GroupInfo& group_info) const {
    return name_call(kind_, number_, group_info);
  }
  CallKind kind() const { return kind_; }
  std::uint64_t number() const { return number_; }
  const CallPtr& check() const { return check_; }  // may be null
  bool is_checked() const { return !check_ || (check_->done() && !check_->failure()); }
  // Why it will never land.
  std::optional<Failure> failure() const;

  // The caller's stream, or a future, depends on it.
  std::atomic<bool> is_awaited{false};

 private:
  friend class PendingQueue;

  const CallKind kind_;
  const std::uint64_t number_;
  const Seconds timeout_;
  const CallPtr check_;

  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> recorded_;
  std::shared_ptr<const Event> event_;
  VendorBackend::WorkPtr work_;
  std::atomic<bool> is_launched_{false};

  mutable std::mutex mutex_;
  std::unique_ptr<StorageGuard> tensors_;
  std::optional<Failure> failure_;
};

using PendingWorkPtr = std::shared_ptr<PendingWork>;

// Those of one group. Any thread may call, and only retire() calls the device.
class PendingQueue {
 public:
  explicit PendingQueue(const GroupInfo& group_info) : group_info_(group_info) {}

  // Before the launch. Throws Error once the queue has failed.
  void add(const PendingWorkPtr& work);
  // Takes out and returns those that have landed. Throws what PendingWork::has_landed throws.
  std::vector<PendingWorkPtr> retire();
  std::vector<PendingWorkPtr> contents() const;
  bool empty() const;
  // Whether a thread is still launching one of the calls, also of those that have failed.
  bool is_launching() const;

  // Call it every few milliseconds. A call that waits for its check is the group's to time.
  std::optional<Failure> find_timeout(c10::Device device);

  // Fails all its calls, and all later ones. They stay in the queue, and keep their tensors.
  void fail(const Failure& cause);
  std::optional<Failure> failure() const;

 private:
  const GroupInfo& group_info_;

  mutable std::mutex mutex_;
  std::list<PendingWorkPtr> works_;
  Stopwatch since_progress_;
  std::optional<Failure> failure_;
};

}  // namespace ucc_safe
