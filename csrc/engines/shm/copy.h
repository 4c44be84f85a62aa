// A copy into memory that another core has just read.
#pragma once

#include "common/bytes.h"

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

namespace ucc_safe::shm {

// Ordinary stores must first fetch each cache line from the reader's cache. Across chiplets, that
// was measured at eight times the cost of the copy. Non-temporal stores avoid it. They are fenced
// before returning, so a release store may follow.
inline void copy_non_temporal(std::byte* to, ConstBytes from) {
#if defined(__x86_64__)
  if (from.size() >= 16 * kKiB) {
    const std::size_t head = -reinterpret_cast<std::uintptr_t>(to) % kCacheLine;
    const std::size_t tail = head + round_down(from.size() - head, kCacheLine);
    copy_bytes(to, from.first(head));
    const std::byte* const source = from.data();
#pragma GCC unroll 4
    for (std::size_t at = head; at < tail; at += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(source + at)));
    }
    _mm_sfence();
    copy_bytes(to + tail, from.subspan(tail));
    return;
  }
#endif
  copy_bytes(to, from);
}

}  // namespace ucc_safe::shm
