#include "tensors/callback_executor.h"

#include "common/blocking_pool.h"
#include "common/log.h"
#include "common/text.h"

namespace ucc_safe {
namespace {

constexpr auto kOvertakeDelay = 100ms;
// Overtaking a callback of the same group may reorder that group's calls, so it is allowed only
// late, to break a deadlock.
constexpr auto kOvertakeDelayInGroup = 3s;
constexpr Seconds kExitTimeout = 2s;

thread_local int current_depth = 0;

}  // namespace

int CallbackExecutor::depth() { return current_depth; }

void CallbackExecutor::post(std::function<void()> job, int depth, const void* group) {
  const std::scoped_lock lock(mutex_);
  jobs_.push_back({std::move(job), depth, group, Clock::now()});
  keep_one_idle();
  changed_.notify_one();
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
    const auto delay = now - std::max(job.posted, last_start_);
    return std::ranges::all_of(running_, [&](const Job& running) {
      return job.depth > running.depth ||
             delay >= (job.group == running.group ? kOvertakeDelayInGroup : kOvertakeDelay);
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
    last_start_ = Clock::now();
    --idle_threads_;
    if (!jobs_.empty()) {
      keep_one_idle();
      changed_.notify_one();
    }
    lock.unlock();
    current_depth = job.depth + 1;
    try {
      job.run();
    } catch (const std::exception& error) {
      log(Level::Warning, cat("a callback of a future raised: ", error.what()));
    }
    job.run = nullptr;
    current_depth = 0;
    lock.lock();
    running_.erase(next);
    ++idle_threads_;
  }
}

void CallbackExecutor::stop() {
  std::unique_lock lock(mutex_);
  for (Stopwatch waited; !(jobs_.empty() && running_.empty()) && waited.elapsed() < kExitTimeout;) {
    lock.unlock();
    std::this_thread::sleep_for(1ms);
    lock.lock();
  }
  stopped_ = true;
}

}  // namespace ucc_safe
