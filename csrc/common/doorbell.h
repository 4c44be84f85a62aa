// How waiting threads sleep, and how this process and its neighbours wake them.
#pragma once

#include <atomic>
#include <cstdint>

#include "common/clock.h"
#include "common/error.h"
#include "common/segment.h"

namespace ucc_safe {

// One futex for all waiters of a process, in memory that its neighbours map. Ringing costs a fence
// and a load while nobody sleeps.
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

  // After a poll that advanced.
  void reset();
  // After one that did not. `will_ring` says that what is awaited rings the doorbell.
  void pause(bool will_ring);

 private:
  Role role_;
  Doorbell* armed_ = nullptr;
  std::uint32_t rings_seen_ = 0;
  Clock::time_point idle_since_{};
};

// For what rings no doorbell, such as a device. Only `watch` sets a deadline.
void poll_until(const std::function<bool()>& done, const CancelCheck& cancel_check);

}  // namespace ucc_safe
