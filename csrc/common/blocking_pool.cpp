#include "common/blocking_pool.h"

#include <condition_variable>
#include <mutex>

namespace ucc_safe {

struct BlockingPool::Worker {
  // Empty once the thread is dismissed.
  std::function<void()> take() {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return next || dismissed; });
    return std::exchange(next, nullptr);
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::function<void()> next;
  bool dismissed = false;
};

BlockingPool::~BlockingPool() {
  if (worker_) {
    dismiss();
    thread_.join();
  }
}

void BlockingPool::post(std::function<void()> task) {
  if (!worker_) {
    auto worker = std::make_shared<Worker>();
    thread_ = start_thread("ucc_safe:errand", [worker] {
      while (const auto next = worker->take()) {
        next();
      }
    });
    worker_ = std::move(worker);
  }
  {
    const std::scoped_lock lock(worker_->mutex);
    worker_->next = std::move(task);
  }
  worker_->changed.notify_one();
}

void BlockingPool::dismiss() {
  const std::shared_ptr<Worker> worker = std::move(worker_);
  const std::scoped_lock lock(worker->mutex);
  worker->dismissed = true;
  worker->changed.notify_one();
}

}  // namespace ucc_safe
