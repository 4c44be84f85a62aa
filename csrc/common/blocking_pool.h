// The threads for work that may block, such as a call to the store or to NCCL.
#pragma once

#include <future>
#include <memory>

#include "common/clock.h"
#include "common/error.h"

namespace ucc_safe {

// Starts `task` at once, on an idle thread or a new one, so that no task waits for another. Throws
// std::system_error if no thread can be started. The task must not throw. Any thread may call.
void run_in_pool(std::function<void()> task);

// For a thread of ours, which has nobody to throw to. Returns whether the task was started.
bool try_run_in_pool(std::function<void()> task);

// Puts a deadline and Ctrl-C on a blocking call, and returns its result. If `cancel_check` throws
// first, the call is left to finish alone, so `work` must own all that it touches.
template <typename Work>
std::invoke_result_t<Work> run_blocking(Work work, const CancelCheck& cancel_check) {
  // The work's captures are destroyed before the caller goes on, and perhaps exits.
  auto task = std::make_shared<std::packaged_task<std::invoke_result_t<Work>()>>(
      [work = std::make_unique<Work>(std::move(work))]() mutable {
        const auto owned = std::move(work);
        return (*owned)();
      });
  auto result = task->get_future();
  run_in_pool([task] { (*task)(); });
  while (result.wait_for(kCancelCheckInterval) != std::future_status::ready) {
    cancel_check();
  }
  return result.get();
}

}  // namespace ucc_safe
