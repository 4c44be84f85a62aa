// What monitors say to each other.
#pragma once

#include <bitset>
#include <cstdint>
#include <string>

namespace ucc_safe {

// How a member stopped being part of the job.
struct PeerState {
  // A later kind says more, and replaces an earlier one.
  enum class Kind : std::uint8_t {
    Present,
    Unreachable,  // frozen or cut off: it may still run
    Died,         // its sockets closed without a word
    Left,
    Failed,  // of an exception or a fatal signal
    Last = Failed,
  };

  Kind kind = Kind::Present;
  std::string words;  // Failed: its last words; Silent: for how long

  void fields(auto& io) { io(kind, words); }
};

struct Frame {
  enum class Kind : std::uint8_t { PeerState, Notice, Last = Notice };

  Kind kind = Kind::PeerState;
  int member = 0;            // whose fate, or who wrote the notice
  std::uint64_t serial = 0;  // of a notice, counting from 1 for each writer
  std::string body;

  void fields(auto& io) { io(kind, member, serial, body); }
};

// Which of one writer's notices have been seen. They come many times, and nearly in order.
class SeenSerials {
 public:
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
