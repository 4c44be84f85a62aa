#include "tensors/callback_executor.h"

#include <unistd.h>

#include "common/blocking_pool.h"
#include "common/doorbell.h"
#include "common/log.h"
#include "common/text.h"

namespace ucc_safe {
namespace {

constexpr auto kOvertakeDelay = 100ms;
constexpr auto kOvertakeDelayInGroup = 3s;  // programs may rely on the order within a group
constexpr Seconds kSlowAtExit = 10s;

thread_local bool is_in_job = false;
std::terminate_handler previous_terminate = nullptr;

// Python ends a thread that asks for the GIL during its shutdown. Inside torch's C++ code that
// calls std::terminate(), so such a thread sleeps instead until the process is gone.
[[noreturn]] void sleep_if_in_job() {
  while (is_in_job) {
    pause();
  }
  previous_terminate();
  std::abort();
}

}  // namespace

void CallbackExecutor::post(Job job) {
  const std::scoped_lock lock(mutex_);
  jobs_.push_back(std::move(job));
  keep_one_idle();
  changed_.notify_one();
}

bool CallbackExecutor::is_idle() {
  const std::scoped_lock lock(mutex_);
  return open_futures == 0 && jobs_.empty() && running_.empty();
}

void CallbackExecutor::start() {
  const std::scoped_lock lock(mutex_);
  if (!is_started_) {
    start_thread("ucc_safe:future", [this] { work(true); }).detach();
    is_started_ = true;
    ++idle_threads_;
  }
}

// If no thread can be started, the job waits for the permanent thread.
void CallbackExecutor::keep_one_idle() {
  if (idle_threads_ == 0 && !jobs_.empty() && !stopped_ &&
      try_run_in_pool([this] { work(false); })) {
    ++idle_threads_;
  }
}

std::list<CallbackExecutor::Job>::iterator CallbackExecutor::next_job() {
  if (stopped_) {
    return jobs_.end();
  }
  const auto now = Clock::now();
  return std::ranges::find_if(jobs_, [&](const Job& job) {
    return std::ranges::all_of(running_, [&](const Job& running) {
      return job.depth > running.depth ||
             now - running.started >= (job.group != nullptr && job.group == running.group
                                           ? kOvertakeDelayInGroup
                                           : kOvertakeDelay);
    });
  });
}

void CallbackExecutor::work(bool is_permanent) {
  std::unique_lock lock(mutex_);
  while (true) {
    const auto next = next_job();
    if (next == jobs_.end()) {
      if ((!is_permanent && jobs_.empty()) || stopped_) {
        --idle_threads_;
        return;
      }
      jobs_.empty() ? changed_.wait(lock) : void(changed_.wait_for(lock, kOvertakeDelay));
      continue;
    }
    running_.splice(running_.end(), jobs_, next);
    Job& job = *next;
    job.started = Clock::now();
    --idle_threads_;
    if (!jobs_.empty()) {
      keep_one_idle();
      changed_.notify_one();
    }
    lock.unlock();
    is_in_job = true;
    try {
      job.run();
    } catch (const std::exception& error) {
      log(Level::Warning, cat("a callback of a future raised: ", error.what()));
    }
    job.run = nullptr;
    is_in_job = false;
    lock.lock();
    running_.erase(next);
    ++idle_threads_;
  }
}

void CallbackExecutor::drain(Seconds limit, const CancelCheck& cancel_check) {
  Stopwatch waited;
  bool has_warned = false;
  const auto is_over = [&] {
    if (waited.elapsed() > kSlowAtExit && !std::exchange(has_warned, true)) {
      log(Level::Warning, "the process is waiting for the callback of a future before it exits");
    }
    const std::scoped_lock lock(mutex_);
    const auto is_overdue = [](const Job& job) {
      return job.group != nullptr && Clock::now() - job.started > job.timeout;
    };
    return waited.elapsed() > limit ||
           (std::ranges::all_of(running_, is_overdue) && (jobs_.empty() || idle_threads_ == 0));
  };
  poll_until(is_over, cancel_check);
}

void CallbackExecutor::stop() {
  const std::scoped_lock lock(mutex_);
  if (!std::exchange(stopped_, true) && !running_.empty()) {
    previous_terminate = std::set_terminate(sleep_if_in_job);
  }
}

}  // namespace ucc_safe
