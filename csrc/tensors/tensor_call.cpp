#include "tensors/tensor_call.h"

#include <c10/core/StreamGuard.h>

#include "runtime/progress.h"
#include "tensors/callback_executor.h"
#include "tensors/interpreter.h"

namespace ucc_safe {

TensorCall::TensorCall(TensorOps ops)
    : ops_(std::move(ops)), callback_depth_(PendingFutures::depth()) {
  signature = ops_.front().signature;
  bytes = total_bytes(ops_);
}

Tensors TensorCall::results() const {
  return outputs_of(storage_guard_ ? storage_guard_->given() : ops_);
}

void TensorCall::on_completing() noexcept {
  result.set(failure());
  if (storage_guard_) {
    storage_guard_->end();
  }
}

FuturePtr TensorCall::future(std::shared_ptr<TensorCall> self) {
  demand();
  if (!done() || !futures->empty()) {
    CallbackExecutor::instance().start();  // a world of one has no job that did
  }
  FuturePtr future;
  bool was_published = false;
  {
    const std::scoped_lock lock(mutex_);
    if (!future_) {
      future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), devices());
      ++CallbackExecutor::instance().open_futures;
      if (!is_message()) {
        futures->add(number(), callback_depth_);
      }
    }
    future = future_;
    was_published = is_published_;
  }
  if (!done()) {
    return future;
  }
  // A callback that is added to a complete future runs at once, and would overtake earlier ones.
  const bool must_queue = !was_published && !is_message() && callback_depth_ == 0 &&
                          PendingFutures::depth() == 0 && futures->has_before(number());
  must_queue ? publish_later(std::move(self)) : publish();
  return future;
}

std::exception_ptr TensorCall::error() const {
  return failure() ? python::make_error(*failure()) : nullptr;
}

void TensorCall::publish() {
  std::unique_lock lock(mutex_);
  const std::function<void()> profiler_end = std::exchange(profiler_end_, nullptr);
  // Under the lock, or a waiter could return and stop the profile while another thread is in here.
  if (profiler_end) {
    profiler_end();
  }
  const auto future = future_;
  is_published_ = true;
  lock.unlock();
  if (!future || future->completed()) {
    return;
  }
  // These may take the GIL, so they come before the claim: the thread that loses the claim may hold
  // the GIL while it waits.
  std::exception_ptr raised = error();
  c10::OptionalStreamGuard stream_guard;  // a future records its event on the current stream
  try {
    if (const auto stream = raised ? std::nullopt : stream_for_future()) {
      stream_guard.reset_stream(*stream);
      order_stream();
    }
  } catch (const std::exception&) {
    raised = std::current_exception();
  }
  c10::IValue value(results());
  lock.lock();
  const bool lost = std::exchange(future_claimed_, true);
  lock.unlock();
  if (lost) {
    future->wait();
    return;
  }
  const PendingFutures::CallbackScope scope(*futures, is_message() ? 0 : number(), callback_depth_);
  raised ? future->setError(raised) : future->markCompleted(std::move(value));
  --CallbackExecutor::instance().open_futures;
}

void TensorCall::publish_later(std::shared_ptr<Call> self) {
  std::unique_lock lock(mutex_);
  const void* const ordered_in = future_ ? group() : nullptr;
  lock.unlock();
  auto job = [this, self = std::move(self)] {
    prepare_thread();
    publish();
  };
  CallbackExecutor::instance().post({std::move(job), callback_depth_, ordered_in, timeout});
}

// Even dropping a tensor may take the GIL, which the progress thread must never wait for.
void TensorCall::on_completed(std::shared_ptr<Call> self) noexcept {
  std::unique_lock lock(mutex_);
  const bool awaited = future_ || profiler_end_;
  lock.unlock();
  if (awaited || Progress::on_its_thread()) {
    publish_later(std::move(self));
  }
}

}  // namespace ucc_safe
