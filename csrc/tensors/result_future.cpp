#include "tensors/result_future.h"

#include "tensors/callback_executor.h"

namespace ucc_safe {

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
    CallbackExecutor::instance().post({[future = std::move(future_), result = *result_] {
      future->markCompleted(static_cast<int>(result));
    }});
  }
}

FuturePtr ResultFuture::get() {
  const std::scoped_lock lock(mutex_);
  if (!future_) {
    future_ = c10::make_intrusive<c10::ivalue::Future>(c10::AnyEnumType::get());
  }
  if (result_) {
    future_->markCompleted(static_cast<int>(*result_));
    return std::move(future_);
  }
  CallbackExecutor::instance().start();  // a world of one has no job that did
  return future_;
}

}  // namespace ucc_safe
