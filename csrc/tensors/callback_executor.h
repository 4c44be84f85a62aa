// The threads on which futures complete.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>

#include "common/clock.h"
#include "common/process.h"

namespace ucc_safe {

// A callback may issue a collective and wait for it, as PowerSGD's do. Jobs run one at a time, so
// that all ranks issue those in the same order. A job runs on an extra thread only if a running
// callback caused it, or if it has waited too long. Thread-safe.
class CallbackExecutor {
 public:
  static CallbackExecutor& instance() { return per_process<CallbackExecutor>(); }
  // The nesting depth of the callback that this thread is running, or 0.
  static int depth();

  // Does nothing if the thread is running. Throws std::system_error.
  void start();
  void post(std::function<void()> job, int depth, const void* group);
  // At exit: waits briefly for the jobs, so that none takes the GIL after the interpreter is gone.
  void stop();

 private:
  struct Job {
    std::function<void()> run;
    int depth = 0;
    const void* group = nullptr;
    Clock::time_point posted;
  };

  void work(bool is_permanent);
  // These need mutex_.
  std::list<Job>::iterator next_job();
  void keep_one_idle();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Job> jobs_;
  std::list<Job> running_;
  Clock::time_point last_start_;
  int idle_threads_ = 0;
  bool is_started_ = false;
  bool stopped_ = false;
};

}  // namespace ucc_safe
