// The messages that failure detectors exchange.
#pragma once

#include <bitset>
#include <cstdint>
#include <string>

namespace ucc_safe {

// Whether a rank is still in the job, and if not, why.
struct PeerState {
  // A later kind is more specific, and replaces an earlier one.
  enum class Kind : std::uint8_t {
    Present,
    Unreachable,  // frozen or cut off; may still be running
    Died,         // its process has ended, and gave no reason
    Left,
    Failed,  // an exception or a fatal signal
    Last = Failed,
  };

  Kind kind = Kind::Present;
  std::string detail;  // Failed: the exit reason. Unreachable: for how long it was silent, or empty
                       // if it refuses connections.

  void fields(auto& io) { io(kind, detail); }
};

struct Frame {
  enum class Kind : std::uint8_t {
    PeerState,
    Notice,     // flooded to all ranks
    Direct,     // a notice that is routed to one rank
    Heartbeat,  // a notice that goes no further than its link
    Last = Heartbeat
  };

  Kind kind = Kind::PeerState;
  int job_rank = 0;          // whose state this is, or who sent the notice
  std::uint64_t serial = 0;  // Notice: counts from 1 for each sender. Direct: the recipient
  std::string body;

  void fields(auto& io) { io(kind, job_rank, serial, body); }
};

// Filters out duplicates of one sender's notices. Flooding delivers each many times, nearly in
// order, so a sliding window is enough.
class SeenSerials {
 public:
  // Returns false for a duplicate, or a serial older than the window.
  bool insert(std::uint64_t serial) {
    if (serial > highest_) {
      recent_ <<= serial - highest_;
      highest_ = serial;
    }
    const std::uint64_t age = highest_ - serial;
    if (age >= recent_.size() || recent_[age]) {
      return false;
    }
    recent_[age] = true;
    return true;
  }

 private:
  std::uint64_t highest_ = 0;
  std::bitset<256> recent_;
};

}  // namespace ucc_safe
