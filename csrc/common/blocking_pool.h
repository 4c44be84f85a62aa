// Puts a deadline and Ctrl-C on someone else's blocking call.
#pragma once

#include <future>
#include <memory>
#include <type_traits>

#include "common/clock.h"
#include "common/error.h"
#include "common/process.h"

namespace ucc_safe {

// Runs one errand at a time on a thread that it keeps between them. For one thread.
class BlockingPool {
 public:
  BlockingPool() = default;
  BlockingPool(const BlockingPool&) = delete;
  BlockingPool& operator=(const BlockingPool&) = delete;
  ~BlockingPool();

  // Returns the result of `work`. If `watch` throws first, the thread is left to finish alone, so
  // `work` must own all that it touches.
  template <typename Work>
  std::invoke_result_t<Work> run(Work work, const CancelCheck& cancel_check) {
    auto task = std::make_shared<std::packaged_task<std::invoke_result_t<Work>()>>(std::move(work));
    auto result = task->get_future();
    post([task] { (*task)(); });
    try {
      while (result.wait_for(kCancelCheckInterval) != std::future_status::ready) {
        cancel_check();
      }
    } catch (...) {
      dismiss();
      thread_.detach();
      throw;
    }
    return result.get();
  }

 private:
  struct Worker;

  void post(std::function<void()> task);
  void dismiss();

  std::shared_ptr<Worker> worker_;
  std::thread thread_;
};

template <typename Work>
std::invoke_result_t<Work> run_blocking(Work work, const CancelCheck& cancel_check) {
  return BlockingPool().run(std::move(work), cancel_check);
}

}  // namespace ucc_safe
