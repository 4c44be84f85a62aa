// The threads on which futures complete.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>

#include "common/clock.h"
#include "common/error.h"
#include "common/process.h"

namespace ucc_safe {

// Jobs run one at a time, in order. A callback may make a collective and wait for its future, as
// PowerSGD's do, so a job runs on an extra thread if a running callback caused it, or seems to be
// blocked. Thread-safe.
class CallbackExecutor {
 public:
  struct Job {
    std::function<void()> run;
    int depth = 0;                // see PendingFutures
    const void* group = nullptr;  // null if it runs no callback
    Seconds timeout{};            // how long the process waits for it at exit
    Clock::time_point started{};
  };

  static CallbackExecutor& instance() { return per_process<CallbackExecutor>(); }

  // Does nothing if the thread is running. Throws std::system_error.
  void start();
  void post(Job job);
  // False if a future is still to run its callbacks, or is running them.
  bool is_idle();
  // At exit: waits for the jobs. Gives up on one that outlasts its timeout, or on all after
  // `limit`.
  void drain(Seconds limit, const CancelCheck& cancel_check);
  // Starts no more jobs, so that none takes the GIL after the interpreter is gone.
  void stop();

  // The futures that the program holds and that have not completed, or not yet been posted.
  std::atomic<std::size_t> open_futures{0};

 private:
  void work(bool is_permanent);
  // These need mutex_.
  std::list<Job>::iterator next_job();
  void keep_one_idle();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Job> jobs_;
  std::list<Job> running_;
  int idle_threads_ = 0;
  bool is_started_ = false;
  bool stopped_ = false;
};

}  // namespace ucc_safe
