// One collective or message, from the moment it is made until it has settled.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "common/bytes.h"
#include "common/call_log.h"
#include "common/clock.h"
#include "common/error.h"
#include "common/task.h"

namespace ucc_safe {

class Guard;

// The caller fills in the first fields and submits it. From then on it belongs to whichever thread
// drives its group, and others may read only done(), and the outcome once that is true.
class Call {
 public:
  static constexpr int kAnyPeer = -1;

  // Of a send or a recv.
  struct Envelope {
    int peer = kAnyPeer;  // in the group; a recv from any peer gets the sender's here
    int tag = 0;
    Bytes data;

    // The rest is for the DirectPath, which only messages with tag 0 take.
    std::uint64_t device = 0;        // DirectPath::device(), if this end would like to take it
    bool launched = false;           // this end has taken it already, so the other must follow
    bool connects = false;           // no message, but a receiver's request to connect
    std::vector<std::byte> relay{};  // stands in for a CPU tensor, which only the driver may touch
  };

  virtual ~Call() = default;

  bool is_message() const { return ucc_safe::is_message(signature.kind); }
  bool done() const { return done_.load(std::memory_order_acquire); }
  const std::optional<Failure>& failure() const { return failure_; }
  std::uint64_t number() const { return number_; }
  const void* group() const { return group_; }  // only to tell groups apart

  // A message may wait for its match without limit, until someone wants its outcome.
  void demand() { demanded_.store(true, std::memory_order_relaxed); }

  Signature signature;
  Seconds timeout{};
  Envelope envelope;
  bool moved = false;  // set by its driver on any progress, which restarts the timeout
  bool polls = false;  // it waits for a device, which rings no Doorbell
  // A message that the DirectPath has not launched yet. Any thread may clear it.
  std::atomic<bool> held{false};

 protected:
  // The body of a collective.
  virtual Task run(Guard& /*guard*/) { co_return; }
  // A launched recv has met a send of the right size.
  virtual void on_matched() {}
  // A send's data is wanted in host memory. It may be told more than once.
  virtual void on_granted() {}
  // Where that data is, or null while it is on its way there.
  virtual const std::byte* payload() { return envelope.data.data(); }
  // A recv has all its data.
  virtual void on_received() {}
  // Just before done() turns true. Must not block.
  virtual void on_completing() noexcept {}
  // After done() has turned true, with no lock held. Must not block on the progress thread, which
  // includes dropping `self` if that can take the GIL.
  // NOLINTNEXTLINE(performance-unnecessary-value-param): it hands the call over
  virtual void on_completed(std::shared_ptr<Call> /*self*/) noexcept {}

 private:
  friend class Group;
  friend class P2PMatcher;
  friend class Watchdog;

  std::uint64_t number_ = 0;
  const void* group_ = nullptr;
  CallLog::Ticket ticket_ = 0;
  std::optional<Stopwatch> stalled_;
  std::atomic<bool> demanded_{false};
  std::atomic<bool> done_{false};
  std::optional<Failure> failure_;
};

using CallPtr = std::shared_ptr<Call>;

}  // namespace ucc_safe
