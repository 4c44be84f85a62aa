// A ring buffer of this process's most recent calls, for errors and crash reports. Thread-safe.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>
#include <vector>

#include "common/signature.h"

namespace ucc_safe {

class CallLog {
 public:
  static constexpr std::size_t kLength = 32;  // of a Snapshot

  using Ticket = std::uint64_t;

  struct Entry {
    FixedText<47> group;
    std::uint64_t number = 0;  // a group numbers its collectives and its messages separately
    Signature signature;
    bool finished = false;
    std::uint64_t group_id = 0;
    Ticket ticket = 0;
    std::int64_t unix_ns = 0;  // when it was made, to a few milliseconds
  };

  struct Snapshot {
    std::array<Entry, kLength> entries;  // oldest first
    std::size_t size = 0;
    FixedText<255> refusal;  // why a call after the last entry was refused, if one was
  };

  static CallLog& instance();

  Ticket record(std::string_view group, std::uint64_t group_id, std::uint64_t number,
                const Signature& signature);
  void finish(Ticket ticket);
  void record_refusal(std::string_view reason);

  std::vector<Entry> last(std::size_t count);  // oldest first
  // Async-signal-safe. Reads without the lock after 100 ms, since a crashed thread may hold it.
  void copy_to(Snapshot& snapshot);

 private:
  static constexpr std::size_t kCapacity = 2048;

  bool try_lock() { return !busy_.exchange(true, std::memory_order_acquire); }
  void lock();
  void unlock() { busy_.store(false, std::memory_order_release); }

  std::atomic<bool> busy_{false};
  std::array<Entry, kCapacity> ring_;
  Ticket next_ = 0;
  FixedText<255> refusal_;
};

// `all_reduce(sum) of 4 x float32 (call 97 of group "tp")`. Async-signal-safe.
FixedText<319> describe(const CallLog::Entry& entry);

}  // namespace ucc_safe
