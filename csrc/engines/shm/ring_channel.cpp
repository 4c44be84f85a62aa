#include "engines/shm/ring_channel.h"

#include "engines/shm/copy.h"

namespace ucc_safe::shm {
namespace {

// A frame is a length and its bytes, padded to a cache line. It never wraps around: a length of
// kWrap says that the next frame is at the start of the ring.
using Length = std::uint64_t;
constexpr Length kWrap = ~Length{0};
constexpr std::size_t kMaxFrame = 64 * kKiB;

std::size_t footprint(std::size_t length) { return round_up(sizeof(Length) + length, kCacheLine); }

}  // namespace

Cursors& RingChannel::cursors(int owner, int peer) const {
  return Layout::cursors(node_.segments[owner], Layout::index(owner, peer));
}

std::byte* RingChannel::ring(int from, int to) const {
  return node_.layout.ring(node_.segments[from], Layout::index(from, to));
}

std::size_t RingChannel::max_frame() const {
  return std::min(node_.layout.ring_bytes() / 4, kMaxFrame) - sizeof(Length);
}

bool RingChannel::try_send(int peer, ConstBytes head, ConstBytes body) {
  const std::size_t capacity = node_.layout.ring_bytes();
  auto& written = cursors(node_.self, peer).written;
  const std::uint64_t start = written.load(std::memory_order_relaxed);
  const Length length = head.size() + body.size();
  const std::size_t to_end = capacity - start % capacity;
  const std::size_t skipped = footprint(length) > to_end ? to_end : 0;
  const std::uint64_t end = start + skipped + footprint(length);
  if (end - cursors(peer, node_.self).read.load(std::memory_order_acquire) > capacity) {
    return false;
  }
  std::byte* const base = ring(node_.self, peer);
  if (skipped > 0) {
    copy_bytes(base + start % capacity, bytes_of(kWrap));
  }
  std::byte* const frame = base + (start + skipped) % capacity;
  copy_bytes(frame, bytes_of(length));
  copy_bytes(frame + sizeof length, head);
  copy_non_temporal(frame + sizeof length + head.size(), body);
  written.store(end, std::memory_order_release);
  node_.wake(peer);
  return true;
}

bool RingChannel::poll(Receiver& receiver) {
  const std::size_t capacity = node_.layout.ring_bytes();
  bool advanced = false;
  for (int peer = 0; peer < node_.size(); ++peer) {
    if (peer == node_.self) {
      continue;
    }
    auto& read = cursors(node_.self, peer).read;
    const std::uint64_t end = cursors(peer, node_.self).written.load(std::memory_order_acquire);
    for (std::uint64_t at = read.load(std::memory_order_relaxed); at < end;) {
      const std::byte* const frame = ring(peer, node_.self) + at % capacity;
      const std::size_t to_end = capacity - at % capacity;
      Length length = 0;
      std::memcpy(&length, frame, sizeof length);
      if (length == kWrap) {
        at += to_end;
        continue;
      }
      if (length > to_end - sizeof length) {
        throw EngineError("a neighbour has overwritten its shared memory");
      }
      receiver.on_frame(peer, {frame + sizeof length, length});
      at += footprint(length);
      read.store(at, std::memory_order_release);
      node_.wake(peer);
      advanced = true;
    }
  }
  return advanced;
}

}  // namespace ucc_safe::shm
