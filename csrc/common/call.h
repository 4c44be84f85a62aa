// One collective, send or recv, from its submission to its completion.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "common/bytes.h"
#include "common/call_log.h"
#include "common/call_origin.h"
#include "common/clock.h"
#include "common/error.h"
#include "common/pending_futures.h"
#include "common/task.h"
#include "common/wait_timer.h"

namespace ucc_safe {

class Guard;

// The caller fills in the public fields and submits the call. After that only the thread that
// drives the group may touch it. Other threads may read done(), and the result once that is true.
class Call {
 public:
  static constexpr int kAnyPeer = -1;

  // The peer, tag and buffer of a send or recv.
  struct Envelope {
    int peer = kAnyPeer;  // group rank; a recv from any peer gets its sender's
    int tag = 0;
    Bytes data;

    // The rest is for the DirectPath, which carries only messages with tag 0.
    std::uint64_t device = 0;  // DirectPath::device(), or 0 to avoid that path
    bool launched = false;     // already launched there, so the peer must use it too
    bool connects = false;     // not a message, but a receiver's request to connect
    // A copy of a CPU tensor's data, since only the driving thread may touch the tensor.
    std::vector<std::byte> relay{};
    std::size_t inline_bytes = 0;  // of a send: those that went with its offer
  };

  virtual ~Call() = default;

  bool is_message() const { return ucc_safe::is_message(signature.kind); }
  bool done() const { return done_.load(std::memory_order_acquire); }
  const std::optional<Failure>& failure() const { return failure_; }
  std::uint64_t number() const { return number_; }
  const void* group() const { return group_; }  // only to tell groups apart

  // Starts the timeout of a send or recv. Until then, it may stay unmatched.
  void start_timeout() {
    if (is_message() && !is_timed_.exchange(true)) {
      ++demands_;
    }
  }
  // Notes that the program is waiting for the call or polling it, and may go on to other work.
  void note_polled() {
    polled_at_.store(Clock::now(), std::memory_order_relaxed);
    start_timeout();
  }
  // Notes that a future or a stream depends on the call from now on.
  void demand() {
    is_demanded_.store(true, std::memory_order_relaxed);
    start_timeout();
  }
  bool is_awaited(Clock::time_point now) const {
    return is_demanded_ || now - polled_at_.load(std::memory_order_relaxed) < 1s;
  }

  Signature signature;
  Seconds timeout{};
  std::uint64_t bytes = 0;  // of a collective, for statistics
  Envelope envelope;
  CallOrigin origin;
  std::shared_ptr<PendingFutures> futures;  // its group's; set on submission
  bool may_race = false;  // a thread that runs no callback made it while its group's were pending
  std::uint64_t callback_calls = 0;  // PendingFutures::callback_calls, once it was made
  bool made_progress = false;        // set by the driving thread; restarts the timeout
  bool polls = false;                // it waits for a device, which cannot ring the Doorbell
  // True until the DirectPath has launched the message. Any thread may clear it.
  std::atomic<bool> awaits_launch{false};

 protected:
  // The body of a collective.
  virtual Task run(Guard& /*guard*/) { co_return; }
  // Called whenever that body is about to be polled. May throw, to fail the call.
  virtual void before_step() {}
  // A recv that is already launched has matched a send of the right size.
  virtual void on_matched() {}
  // The receiver wants this send's data through host memory. May be called more than once.
  virtual void on_granted() {}
  // A send's data in host memory, or null while it is being copied there.
  virtual const std::byte* payload() { return envelope.data.data(); }
  // A recv has all its data.
  virtual void on_received() {}
  // Just before done() turns true. Must not block.
  virtual void on_completing() noexcept {}
  // Called after done() turns true, with no lock held. Must not block the progress thread, so must
  // not drop `self` there if that can take the GIL.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): it hands the call over
  virtual void on_completed(std::shared_ptr<Call> /*self*/) noexcept {}

 private:
  friend class Group;
  friend class P2PMatcher;
  friend class Watchdog;

  static inline std::atomic<std::uint64_t> demands_{0};  // tells watchdogs to look again

  std::uint64_t number_ = 0;
  const void* group_ = nullptr;
  CallLog::Ticket ticket_ = 0;
  std::optional<Seconds> stalled_since_;  // on the Watchdog's clock
  std::atomic<bool> is_timed_{false};
  std::atomic<bool> is_demanded_{false};
  std::atomic<Clock::time_point> polled_at_{};
  bool is_matched_ = false;  // of a recv
  WaitTimer wait_timer_;
  std::atomic<bool> done_{false};
  std::optional<Failure> failure_;
};

using CallPtr = std::shared_ptr<Call>;

}  // namespace ucc_safe
