// The future of Work::getFutureResult(), which holds a c10d::WorkResult.
#pragma once

#include <ATen/core/ivalue.h>

#include <mutex>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "common/error.h"

namespace ucc_safe {

using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

c10d::WorkResult result_in(const c10::ivalue::Future& future);

// Thread-safe.
class ResultFuture {
 public:
  // Only the first call counts. Callbacks run on the CallbackExecutor, so this never blocks.
  void set(const std::optional<Failure>& failure);
  // Made on demand. `is_for_program` unless torch's recorder asks, whose callback makes no call.
  FuturePtr get(bool is_for_program = false);

 private:
  std::mutex mutex_;
  std::optional<c10d::WorkResult> result_;
  FuturePtr future_;
  bool is_for_program_ = false;
};

}  // namespace ucc_safe
