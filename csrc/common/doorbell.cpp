#include "common/doorbell.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace ucc_safe {
namespace {

constexpr Seconds kSpin = 2us;
// Longer than a peer needs for one chunk, so that a call that is moving data never sleeps.
constexpr Seconds kYieldForRing = 500us;
constexpr Seconds kYieldForPoll = 4ms;
constexpr Seconds kYieldInBackground = 100us;
constexpr Seconds kShortestNap = 20us;
constexpr Seconds kLongestNap = 1ms;

struct OwnSegment {
  Segment segment = Segment::create_or_private(sizeof(Doorbell));
};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

const Segment& Doorbell::own_segment() { return per_process<OwnSegment>().segment; }

Doorbell& Doorbell::own() { return in(own_segment()); }

// A waiter increments sleepers_ and polls once more before it sleeps. ring() reads sleepers_ after
// the change is visible. With a full fence in each, at least one of them sees the other.
void Doorbell::ring() {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  if (sleepers_.load(std::memory_order_relaxed) != 0) {
    rings_.fetch_add(1, std::memory_order_release);
    syscall(SYS_futex, &rings_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
}

void Backoff::reset() {
  idle_since_ = {};
  if (armed_ != nullptr) {
    std::exchange(armed_, nullptr)->sleepers_.fetch_sub(1, std::memory_order_relaxed);
  }
}

void Backoff::pause(bool will_ring) {
  const auto now = Clock::now();
  if (idle_since_ == Clock::time_point()) {
    idle_since_ = now;
  }
  const Seconds idle = now - idle_since_;
  const Seconds busy_limit = !will_ring              ? kYieldForPoll
                             : role_ == Role::Caller ? kYieldForRing
                                                     : kYieldInBackground;
  if (idle < kSpin) {
    relax();
    return;
  }
  if (idle < busy_limit) {
    sched_yield();
    return;
  }
  if (armed_ == nullptr) {
    armed_ = &Doorbell::own();
    armed_->sleepers_.fetch_add(1, std::memory_order_relaxed);
    std::atomic_thread_fence(std::memory_order_seq_cst);
  } else {
    const Seconds nap =
        will_ring ? kCancelCheckInterval : std::clamp(idle / 64, kShortestNap, kLongestNap);
    const timespec timeout{0, std::chrono::duration_cast<std::chrono::nanoseconds>(nap).count()};
    syscall(SYS_futex, &armed_->rings_, FUTEX_WAIT, rings_seen_, &timeout, nullptr, 0);
  }
  rings_seen_ = armed_->rings_.load(std::memory_order_acquire);
}

void poll_until(const std::function<bool()>& done, const CancelCheck& cancel_check) {
  Backoff backoff(Backoff::Role::Caller);
  for (auto last_check = Clock::now(); !done(); backoff.pause(false)) {
    if (const auto now = Clock::now(); now - last_check >= kCancelCheckInterval) {
      last_check = now;
      cancel_check();
    }
  }
}

}  // namespace ucc_safe
