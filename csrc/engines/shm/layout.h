// The layout of each rank's shared-memory segment.
#pragma once

#include <atomic>
#include <vector>

#include "common/doorbell.h"
#include "common/segment.h"
#include "engines/fingerprint.h"

namespace ucc_safe::shm {

static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

// Rounds alternate between two slots. A rank publishes round r only after it has read all of round
// r - 1. So once a rank has seen all others publish r, it may overwrite its slot of r - 1.
struct Slot {
  static constexpr std::size_t kBytes = 256 * kKiB;

  std::atomic<std::uint64_t> round;  // stored with release order, after the rest is written
  Fingerprint fingerprint;
  alignas(kCacheLine) std::byte data[kBytes];  // read by all ranks
};

// The owner's positions in the two rings that it shares with one peer, in bytes since the start.
struct Cursors {
  alignas(kCacheLine) std::atomic<std::uint64_t> written;  // in the ring to the peer
  alignas(kCacheLine) std::atomic<std::uint64_t> read;     // in the ring from the peer
};

// A segment holds two Slots, then three arrays with an entry per peer: Cursors, buffers for rounds,
// and rings for frames.
class Layout {
 public:
  static constexpr int kMaxRanks = 1024;

  explicit Layout(int members) : peers_(members - 1) {}

  std::size_t pair_buffer_bytes() const {
    return std::min(round_down(kMiB / peers_, kCacheLine), 512 * kKiB);
  }
  std::size_t ring_bytes() const {
    return std::min(round_down(2 * kMiB / peers_, 4 * kCacheLine), 512 * kKiB);
  }
  std::size_t total_bytes() const { return ring_offset(peers_); }

  // The index of `member` among the peers of `owner`.
  static std::size_t index(int owner, int member) { return member < owner ? member : member - 1; }

  static Slot& slot(const Segment& segment, std::uint64_t round) {
    return reinterpret_cast<Slot*>(segment.data())[round % 2];
  }
  static Cursors& cursors(const Segment& segment, std::size_t index) {
    return reinterpret_cast<Cursors*>(segment.data() + 2 * sizeof(Slot))[index];
  }
  std::byte* pair_buffer(const Segment& segment, std::size_t index) const {
    return segment.data() + pair_buffer_offset(index);
  }
  std::byte* ring(const Segment& segment, std::size_t index) const {
    return segment.data() + ring_offset(index);
  }

 private:
  std::size_t pair_buffer_offset(std::size_t index) const {
    return 2 * sizeof(Slot) + peers_ * sizeof(Cursors) + index * pair_buffer_bytes();
  }
  std::size_t ring_offset(std::size_t index) const {
    return pair_buffer_offset(peers_) + index * ring_bytes();
  }

  std::size_t peers_;
};

// This rank's mappings of the segments of all ranks on its node.
struct Node {
  int self = 0;
  Layout layout;
  std::vector<Segment> segments;
  std::vector<Segment> doorbells;

  int size() const { return static_cast<int>(segments.size()); }
  void wake(int member) const { Doorbell::in(doorbells[member]).ring(); }
};

}  // namespace ucc_safe::shm
