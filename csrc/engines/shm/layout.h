// What lies where in a member's segment.
#pragma once

#include <atomic>
#include <vector>

#include "common/doorbell.h"
#include "common/segment.h"
#include "engines/fingerprint.h"

namespace ucc_safe::shm {

static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

// Rounds alternate between two slots. A member stamps round r only after it has read all of round
// r - 1, so whoever has seen all stamps of r may overwrite its slot of r - 1.
struct Slot {
  static constexpr std::size_t kBytes = 256 * kKiB;

  std::atomic<std::uint64_t> round;  // released when the rest is written
  Fingerprint fingerprint;
  alignas(kCacheLine) std::byte data[kBytes];  // for all members to read
};

// How far the owner is with one other member's frames, in bytes since the start.
struct Cursors {
  alignas(kCacheLine) std::atomic<std::uint64_t> written;  // of the ring to that member
  alignas(kCacheLine) std::atomic<std::uint64_t> read;     // of the ring from it
};

// Two slots, and then for each other member Cursors, a cell and a ring.
class Layout {
 public:
  static constexpr int kMostMembers = 1024;

  explicit Layout(int members) : others_(members - 1) {}

  std::size_t cell_bytes() const {
    return std::min(round_down(kMiB / others_, kCacheLine), 512 * kKiB);
  }
  std::size_t ring_bytes() const {
    return std::min(round_down(2 * kMiB / others_, 4 * kCacheLine), 512 * kKiB);
  }
  std::size_t total_bytes() const { return ring_offset(others_); }

  // Where `member` comes among those other than `owner`.
  static std::size_t index(int owner, int member) { return member < owner ? member : member - 1; }

  static Slot& slot(const Segment& segment, std::uint64_t round) {
    return reinterpret_cast<Slot*>(segment.data())[round % 2];
  }
  static Cursors& cursors(const Segment& segment, std::size_t index) {
    return reinterpret_cast<Cursors*>(segment.data() + 2 * sizeof(Slot))[index];
  }
  std::byte* cell(const Segment& segment, std::size_t index) const {
    return segment.data() + cell_offset(index);
  }
  std::byte* ring(const Segment& segment, std::size_t index) const {
    return segment.data() + ring_offset(index);
  }

 private:
  std::size_t cell_offset(std::size_t index) const {
    return 2 * sizeof(Slot) + others_ * sizeof(Cursors) + index * cell_bytes();
  }
  std::size_t ring_offset(std::size_t index) const {
    return cell_offset(others_) + index * ring_bytes();
  }

  std::size_t others_;
};

// The members of one island, as one of them has mapped them.
struct Node {
  int self = 0;
  Layout layout;
  std::vector<Segment> segments;
  std::vector<Segment> doorbells;

  int size() const { return static_cast<int>(segments.size()); }
  void ring(int member) const { Doorbell::in(doorbells[member]).ring(); }
};

}  // namespace ucc_safe::shm
