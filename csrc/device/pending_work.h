// Calls that are enqueued on a stream, and that the device has not finished.
#pragma once

#include <c10/util/FunctionRef.h>

#include "device/streams.h"
#include "device/vendor_backend.h"
#include "runtime/group.h"
#include "tensors/result_future.h"
#include "tensors/storage_guard.h"

namespace ucc_safe {

// A call from its launch until the device has finished it. Thread-safe.
class PendingWork {
 public:
  // `check` is null, or the host call that must succeed before this one counts as finished.
  PendingWork(const Call& call, CallPtr check, std::unique_ptr<StorageGuard> tensors = nullptr);

  // Before the launch of a collective, on its stream. Its end must then be a timed event.
  void set_start(c10::Stream stream) { start_.emplace(stream, true); }
  // block() and has_finished_on_device() need one of these.
  void set_end(std::shared_ptr<const Event> event) { event_ = std::move(event); }
  void set_end(VendorBackend::WorkPtr work) { work_ = std::move(work); }

  // These two call the device. The first throws if the device or the communicator has failed.
  bool has_finished_on_device() const;
  void block(c10::Stream stream) const;

  // Remembers a message's tensor, which torch has recorded on a stream, to leak it after a failure.
  void remember_storage(const at::Tensor& tensor) {
    recorded_ = tensor.storage().getWeakStorageImpl();
  }

  // A call on one of our streams holds its `tensors` until the caller's stream waits for it.
  void check_unmodified() const;  // see StorageGuard
  void allow_resizing();
  void release_tensors();  // may take the GIL

  std::string name(const GroupInfo& group_info) const {
    return name_call(kind_, number_, group_info);
  }
  CallKind kind() const { return kind_; }
  std::uint64_t number() const { return number_; }
  const CallPtr& check() const { return check_; }  // may be null
  bool is_checked() const { return !check_ || (check_->done() && !check_->failure()); }
  // Why it will never finish, if it has failed.
  std::optional<Failure> failure() const;

  // Notes that the caller's stream, or a future, depends on it.
  void demand();
  std::atomic<bool> is_awaited{false};
  ResultFuture result;

 private:
  friend class PendingQueue;

  const CallKind kind_;
  const std::uint64_t number_;
  const Seconds timeout_;
  const CallPtr check_;

  // Set by the launching thread, before is_launched_.
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> recorded_;
  std::optional<Event> start_;
  std::shared_ptr<const Event> event_;
  VendorBackend::WorkPtr work_;
  std::atomic<bool> is_launched_{false};  // also after a launch that failed

  // For the thread that calls retire().
  std::optional<Clock::time_point> started_;
  bool is_retired_ = false;

  mutable std::mutex mutex_;
  std::unique_ptr<StorageGuard> tensors_;
  std::optional<Failure> failure_;
};

using PendingWorkPtr = std::shared_ptr<PendingWork>;

// The PendingWork of one group. Thread-safe; only retire() calls the device.
class PendingQueue {
 public:
  explicit PendingQueue(const GroupInfo& group_info) : group_info_(group_info) {}

  // Adds `work`, and then runs `enqueue`, which launches it and sets its end. If that throws, the
  // work stays, since it may be on the device. Throws Error once the queue has failed.
  void launch(const PendingWorkPtr& work, c10::function_ref<void()> enqueue);
  // Removes and returns the finished calls. Throws what has_finished_on_device() throws.
  std::vector<PendingWorkPtr> retire();
  // Tells the group what retire() has seen. For the same thread.
  void report_to(Group& group);
  std::vector<PendingWorkPtr> contents() const;
  bool empty() const;
  // Whether a thread is still launching any of the calls, including failed ones.
  bool is_launching() const;

  // Call every few milliseconds. A call that still waits for its check is timed by the group
  // instead.
  std::optional<Failure> find_timeout(c10::Device device);

  // Fails all its calls, and all later ones. They stay in the queue, and keep their tensors.
  void fail(const Failure& cause);
  std::optional<Failure> failure() const;

 private:
  const GroupInfo& group_info_;
  Seconds waited_{};  // for the thread that calls retire()

  mutable std::mutex mutex_;
  std::vector<PendingWorkPtr> works_;
  Stopwatch since_progress_;
  std::optional<Failure> failure_;
};

}  // namespace ucc_safe
