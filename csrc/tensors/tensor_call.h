// A Call as torch sees it: with tensors, a future and a profiler event.
#pragma once

#include <ATen/core/ivalue.h>

#include <mutex>

#include "common/call.h"
#include "tensors/result_future.h"
#include "tensors/storage_guard.h"

namespace ucc_safe {

// The public methods are thread-safe.
class TensorCall : public Call {
 public:
  explicit TensorCall(TensorOps ops);

  const TensorOps& ops() const { return ops_; }
  Tensors results() const;

  // Made on demand, since most calls never need one.
  FuturePtr future(std::shared_ptr<TensorCall> self);
  // Call these two before submitting.
  void set_storage_guard(std::unique_ptr<StorageGuard> storage_guard) {
    storage_guard_ = std::move(storage_guard);
  }
  void set_profiler_end(std::function<void()> end) { profiler_end_ = std::move(end); }

  void restore_shapes() const {
    if (storage_guard_) {
      storage_guard_->restore_shapes();
    }
  }

  // Once done(): ends the profiler's event and completes the future, which runs its callbacks.
  void publish();
  // Once done(): what wait() raises, or null.
  std::exception_ptr error() const;

  // For calls on a device. The last two require done() without a failure, and raise if the call has
  // since failed on the device.
  virtual std::vector<c10::Device> devices() const { return {}; }
  virtual void order_stream() {}  // makes the current stream wait for the call
  virtual bool has_finished_on_device() { return true; }

  ResultFuture result;

 protected:
  void on_completing() noexcept override;
  void check_unmodified() const {
    if (storage_guard_) {
      storage_guard_->check_unmodified();
    }
  }

 private:
  // Called on our own thread before it completes the future or drops the call.
  virtual void prepare_thread() const noexcept {}
  virtual std::optional<c10::Stream> stream_for_future() const { return std::nullopt; }
  void publish_later(std::shared_ptr<Call> self);
  void on_completed(std::shared_ptr<Call> self) noexcept final;

  const TensorOps ops_;
  const int callback_depth_;
  std::unique_ptr<StorageGuard> storage_guard_;  // null if the caller waits

  std::mutex mutex_;
  FuturePtr future_;
  bool future_claimed_ = false;
  bool is_published_ = false;
  std::function<void()> profiler_end_;
};

using TensorCallPtr = std::shared_ptr<TensorCall>;

}  // namespace ucc_safe
