// What an engine does: move bytes. The algorithms and all arithmetic are written once, above it.
#pragma once

#include <memory>
#include <vector>

#include "common/bytes.h"
#include "common/task.h"
#include "engines/fingerprint.h"

namespace ucc_safe {

// The fingerprints that travel with the first round of a collective.
struct CallHeader {
  struct Disagreement : std::exception {};

  Fingerprint own;
  std::vector<Fingerprint> all;  // filled by the engine
  bool compare = true;
  bool needed = true;  // if not, an engine may leave it out

  void check() const {
    if (compare && !(same_call(all) && balanced(all))) {
      throw Disagreement();
    }
  }
};

// One step of a collective, which all members take. The vectors have an entry for each member, and
// a member's own is ignored.
struct Round {
  struct Inbound {
    std::size_t size = 0;
    std::byte* into = nullptr;        // null lets the engine choose
    const std::byte* data = nullptr;  // where it is; good until the next round
  };

  bool shared = false;  // every entry of `out` is the same, and all members know all sizes
  std::vector<ConstBytes> out;
  std::vector<Inbound> in;
  CallHeader* header = nullptr;  // to be filled and checked before a byte is written
};

// Carries frames between two members, reliably and in order. Never blocks.
class Channel {
 public:
  class Receiver {
   public:
    virtual void on_frame(int peer, ConstBytes frame) = 0;

   protected:
    ~Receiver() = default;
  };

  virtual ~Channel() = default;

  virtual std::size_t max_frame() const = 0;
  // Copies `head` and `body` as one frame, or returns false if there is no room now.
  virtual bool try_send(int peer, ConstBytes head, ConstBytes body) = 0;
  // How many of the latest frames for `peer` might be lost if this process ended now.
  virtual std::size_t unflushed(int peer) = 0;
  // Returns whether anything happened.
  virtual bool poll(Receiver& receiver) = 0;
};

// What must be polled until all members have left its group.
class Drainable {
 public:
  virtual ~Drainable() = default;

  virtual void poll_quietly() {}
  virtual void release() {}  // may block
};

using Drainables = std::vector<std::shared_ptr<Drainable>>;

// Used by one thread at a time. It throws EngineError, and is never used again after that or after
// a cancelled task. Its destructor must not wait for peers: it leaks what release() has not freed.
class Engine : public Drainable {
 public:
  struct Traits {
    std::size_t max_peer_bytes = 0;  // the most bytes between two members in a round
    std::size_t max_shared_bytes =
        0;                       // the most in a shared round, where each Inbound has its `into`
    std::size_t one_shot = 0;    // up to here, an allreduce sends everything to everyone
    bool notifies = false;       // it rings the Doorbell, so that waiters need not poll
    bool direct = false;         // all members read one copy of what is shared
    bool remote_access = false;  // a peer or a card may reach buffers while we do not poll
    bool needs_drain = false;    // it must be polled until all members have left
  };

  virtual Traits traits() const = 0;
  virtual Task exchange(Round& round) = 0;
  // Ends a collective. Returns only if its data was right on all members.
  virtual Task confirm() { co_return; }
  virtual Channel& channel() = 0;

  // Its device and its own last words, for an error.
  virtual std::string describe_state() const { return ""; }
};

// Moves the bytes of a round between the memories of devices. It is used as an Engine is, and
// always exposes its buffers.
class Transport : public Drainable {
 public:
  virtual Task exchange(const Round& round) = 0;  // each Inbound has its `into`
};

}  // namespace ucc_safe
