// Puts waiting threads to sleep, and lets any rank on the host wake them.
#pragma once

#include <atomic>
#include <cstdint>

#include "common/clock.h"
#include "common/error.h"
#include "common/segment.h"

namespace ucc_safe {

// One futex for all waiters of a process, in memory that the host's other ranks map. While no
// thread sleeps, ring() costs a fence and a load. Thread-safe.
class Doorbell {
 public:
  static Doorbell& own();
  static const Segment& own_segment();
  static Doorbell& in(const Segment& segment) {
    return *reinterpret_cast<Doorbell*>(segment.data());
  }

  // Call after the change that a waiter may be waiting for.
  void ring();

 private:
  friend class Backoff;

  std::atomic<std::uint32_t> sleepers_;
  std::atomic<std::uint32_t> rings_;
};

// Paces one thread's polling: it spins briefly, then yields, then sleeps.
class Backoff {
 public:
  enum class Role : std::uint8_t {
    Caller,      // has nothing else to do
    Background,  // competes with the application's compute
  };

  explicit Backoff(Role role) : role_(role) {}
  Backoff(const Backoff&) = delete;
  Backoff& operator=(const Backoff&) = delete;
  ~Backoff() { reset(); }

  // Call after a poll that made progress.
  void reset();
  // Call after a poll that made none. `will_ring` means that the awaited event rings the Doorbell,
  // so the thread can sleep longer.
  void pause(bool will_ring);

 private:
  Role role_;
  Doorbell* armed_ = nullptr;
  std::uint32_t rings_seen_ = 0;
  Clock::time_point idle_since_{};
};

// Waits for an event that does not ring the Doorbell, such as a device's. There is no timeout, but
// `cancel_check` may throw.
void poll_until(const std::function<bool()>& done, const CancelCheck& cancel_check);

}  // namespace ucc_safe
