// Lets the host and a stream wait for each other through words of pinned memory. The host only
// loads and stores, so the progress thread never makes a device call, which could block.
#pragma once

#include <c10/core/Stream.h>

#include <atomic>
#include <cstdint>

namespace ucc_safe {

// Blocks a stream until the host opens it. The work behind a gate can be delayed, but not
// cancelled. The owner issues tickets under its own lock, and they are opened in that order. One
// that no stream waits for may be skipped.
class Gate {
 public:
  // It stays valid for the life of the process. Any thread may open it.
  struct Ticket {
    void open() const;

    std::atomic<std::uint32_t>* word = nullptr;
    std::uint32_t number = 0;
  };

  // Whether this stream's device can have gates.
  static bool is_supported(c10::Stream stream);

  // Without `supported`, its tickets do nothing.
  explicit Gate(bool supported);

  Ticket issue() { return {word_, ++issued_}; }
  static void block(c10::Stream stream, Ticket ticket);
  // For an abort. Any thread may call.
  void open_all() const;

 private:
  std::atomic<std::uint32_t>* const word_;
  std::uint32_t issued_ = 0;
};

// Set once a stream has finished the work enqueued before construction. Thread-safe.
class StreamFlag {
 public:
  // On a device without gates, this waits for the stream, and may throw Interrupted.
  explicit StreamFlag(c10::Stream stream);
  StreamFlag(const StreamFlag&) = delete;
  StreamFlag& operator=(const StreamFlag&) = delete;
  ~StreamFlag();

  bool is_set() const { return word_ == nullptr || word_->load(std::memory_order_acquire) != 0; }

 private:
  std::atomic<std::uint32_t>* word_ = nullptr;
};

}  // namespace ucc_safe
