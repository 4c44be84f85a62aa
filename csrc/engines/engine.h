// The engine interface. Engines only move bytes; algorithms and arithmetic are in higher layers.
#pragma once

#include <memory>
#include <vector>

#include "common/bytes.h"
#include "common/error.h"
#include "common/task.h"
#include "engines/fingerprint.h"

namespace ucc_safe {

// The fingerprints that ranks exchange in the first round of a collective.
struct CallHeader {
  struct Disagreement : std::exception {};

  Fingerprint own;
  std::vector<Fingerprint> all;  // of the ranks on this node
  bool compare = true;

  void check() const {
    if (compare && !agree(all)) {
      throw Disagreement();
    }
  }
};

// One communication step of a collective, which all ranks take. The vectors are indexed by rank in
// the group, and the local rank's entry is ignored.
struct Round {
  struct Inbound {
    std::size_t size = 0;
    std::byte* into = nullptr;        // null lets the engine choose
    const std::byte* data = nullptr;  // set by the engine; valid until the next round
  };

  bool shared = false;  // all entries of `out` are the same, and all ranks know all sizes
  std::vector<ConstBytes> out;
  std::vector<Inbound> in;
  CallHeader* header = nullptr;  // the engine fills and checks it before it writes any data
};

// Carries frames between two ranks, reliably and in order. Never blocks.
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
  // Delivers the frames that have arrived. Returns whether it made progress.
  virtual bool poll(Receiver& receiver) = 0;
};

// A resource that must be polled until all ranks have left its group, and is then released.
class Drainable {
 public:
  virtual ~Drainable() = default;

  virtual void poll_ignoring_errors() {}
  virtual void release() {}  // needs nothing from the peers, but may block briefly
};

using Drainables = std::vector<std::shared_ptr<Drainable>>;

// Used by one thread at a time. Methods throw EngineError. After an error or a cancelled task, only
// release() is called. The destructor must not block, so it leaks whatever release() has not freed.
class Engine : public Drainable {
 public:
  struct Traits {
    bool notifies = false;       // it rings the Doorbell, so waiters need not poll
    bool remote_access = false;  // a peer or NIC may access buffers while we do not poll
    bool needs_drain = false;    // it must be polled until all ranks have left
  };

  virtual Traits traits() const = 0;
  virtual Channel& channel() = 0;

  virtual std::vector<std::string> transports() const { return {}; }  // such as "tcp/eth0"
  // Its network devices and its latest log line, for error messages.
  virtual std::string describe_state() const { return ""; }
};

// An engine for ranks that share memory. The other kind is NetworkEngine.
class NodeEngine : public Engine {
 public:
  struct Limits {
    std::size_t max_peer_bytes = 0;    // per pair of ranks in a round
    std::size_t max_shared_bytes = 0;  // per rank in a shared round
    std::size_t one_shot_bytes = 0;    // up to this size, allreduce sends all data to all ranks
  };

  Traits traits() const final { return {.notifies = true}; }
  virtual Limits limits() const = 0;
  virtual Task exchange(Round& round) = 0;
};

// Runs rounds on device memory. The rules for an Engine with `remote_access` apply.
class Transport : public Drainable {
 public:
  virtual Task exchange(const Round& round) = 0;  // each Inbound must have an `into`
};

}  // namespace ucc_safe
