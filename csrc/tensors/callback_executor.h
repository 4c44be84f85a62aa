// The threads on which futures complete.
#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>

#include "common/clock.h"
#include "common/process.h"

namespace ucc_safe {

// A callback may make a collective and wait for it, as PowerSGD's do. So that all ranks make those
// in one order, jobs run one after another. Only a job that a running callback has caused, or one
// that has been held up for long, gets a thread beside it. Any thread may call.
class CallbackExecutor {
 public:
  static CallbackExecutor& instance() { return per_process<CallbackExecutor>(); }
  // How many callbacks deep this thread is.
  static int depth();

  // Does nothing if the thread is running. Throws std::system_error.
  void start();
  void post(std::function<void()> job, int depth, const void* group);
  // At exit: lets the jobs finish, so that none wants the GIL of an interpreter that is gone.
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
