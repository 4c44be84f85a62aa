#include "tensors/result_future.h"

#include "common/pending_futures.h"
#include "tensors/callback_executor.h"

namespace ucc_safe {
namespace {

constexpr Seconds kCallbackAtExit = 30s;

// Keeps the collectives of these futures' callbacks in order. They are kept separate from a
// group's futures, because from torch 2.15 every call has one.
struct RunningResults {
  PendingFutures futures;
  std::atomic<std::uint64_t> count{0};
};

void complete(c10::ivalue::Future& future, c10d::WorkResult result) {
  auto& running = per_process<RunningResults>();
  const std::uint64_t number = ++running.count;
  running.futures.add(number, 0);
  const PendingFutures::CallbackScope scope(running.futures, number, 0);
  future.markCompleted(static_cast<int>(result));
}

}  // namespace

c10d::WorkResult result_in(const c10::ivalue::Future& future) {
  return static_cast<c10d::WorkResult>(future.constValue().toInt());
}

void ResultFuture::set(const std::optional<Failure>& failure) {
  const std::scoped_lock lock(mutex_);
  if (result_) {
    return;
  }
  result_ = !failure                                  ? c10d::WorkResult::SUCCESS
            : failure->kind == Failure::Kind::Timeout ? c10d::WorkResult::TIMEOUT
                                                      : c10d::WorkResult::COMM_ERROR;
  if (future_) {
    // Handed over, because dropping a future may take the GIL.
    CallbackExecutor::instance().post(
        {[future = std::move(future_), result = *result_] { complete(*future, result); }, 0,
         &per_process<RunningResults>(), kCallbackAtExit});
    CallbackExecutor::instance().open_futures -= is_for_program_ ? 1 : 0;
  }
}

FuturePtr ResultFuture::get(bool is_for_program) {
  const std::scoped_lock lock(mutex_);
  if (!future_) {
    future_ = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
  }
  if (result_) {
    future_->markCompleted(static_cast<int>(*result_));
    return std::move(future_);
  }
  CallbackExecutor::instance().start();  // a world of one has no job that did
  if (is_for_program && !std::exchange(is_for_program_, true)) {
    ++CallbackExecutor::instance().open_futures;
  }
  return future_;
}

}  // namespace ucc_safe
