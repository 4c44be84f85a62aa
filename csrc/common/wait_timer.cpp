#include "common/wait_timer.h"

#include <pthread.h>
#include <unistd.h>

#include "common/process.h"

namespace ucc_safe {
namespace {

constexpr Seconds kShortestHoldUp = 1ms;  // a shorter one is not worth a look at /proc

Seconds read_clock(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return Seconds(time.tv_sec + time.tv_nsec * 1e-9);
}

}  // namespace

void WaitTimer::note_caller() {
  thread_local ForkGuard fork_guard;
  thread_local int thread = 0;
  if (thread == 0 || fork_guard.forked()) {
    fork_guard = {};
    thread = gettid();
  }
  caller_ = thread;
  pthread_getcpuclockid(pthread_self(), &caller_clock_);
}

void WaitTimer::note_held_up(Clock::time_point now) {
  if (caller_ != 0 && !held_up_since_ && blocked_since_.load() == Clock::time_point()) {
    held_up_since_ = now;
    run_time_before_ = read_clock(caller_clock_);
  }
}

WaitTimer::Result WaitTimer::result() const {
  if (const auto blocked_since = blocked_since_.load(); blocked_since != Clock::time_point()) {
    return {blocked_since, {}};
  }
  // A thread that waits for a core does not run either, but it is not asleep.
  if (!held_up_since_ || Clock::now() - *held_up_since_ < kShortestHoldUp ||
      process_state(caller_) != 'S') {
    return {};
  }
  return {held_up_since_, read_clock(caller_clock_) - run_time_before_};
}

}  // namespace ucc_safe
