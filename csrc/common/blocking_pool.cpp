#include "common/blocking_pool.h"

#include <condition_variable>
#include <deque>
#include <mutex>

#include "common/process.h"

namespace ucc_safe {
namespace {

// Long enough for one thread to serve a whole bootstrap.
constexpr auto kIdleTimeout = 30ms;

class BlockingPool {
 public:
  void post(std::function<void()> task) {
    const std::scoped_lock lock(mutex_);
    if (idle_threads_ == tasks_.size()) {
      start_thread("ucc_safe:pool", [this] { work(); }).detach();
      ++idle_threads_;
    }
    tasks_.push_back(std::move(task));
    posted_.notify_one();
  }

 private:
  void work() {
    std::unique_lock lock(mutex_);
    while (posted_.wait_for(lock, kIdleTimeout, [&] { return !tasks_.empty(); })) {
      std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      --idle_threads_;
      lock.unlock();
      std::exchange(task, nullptr)();  // destroying it may block too
      lock.lock();
      ++idle_threads_;
    }
    --idle_threads_;
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::function<void()>> tasks_;
  std::size_t idle_threads_ = 0;
};

}  // namespace

void run_in_pool(std::function<void()> task) { per_process<BlockingPool>().post(std::move(task)); }

bool try_run_in_pool(std::function<void()> task) try {
  run_in_pool(std::move(task));
  return true;
} catch (const std::system_error&) {
  return false;
}

}  // namespace ucc_safe
