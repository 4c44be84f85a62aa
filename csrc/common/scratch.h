// A reusable buffer that only grows.
#pragma once

#include <bit>
#include <memory>

#include "common/bytes.h"

namespace ucc_safe {

class Scratch {
 public:
  // Growing discards the contents.
  std::byte* reserve(std::size_t size) {
    if (size > capacity_) {
      const std::size_t capacity = std::bit_ceil(std::max(size, kCacheLine));
      lines_ = std::make_unique_for_overwrite<CacheLine[]>(capacity / kCacheLine);
      capacity_ = capacity;
    }
    return reinterpret_cast<std::byte*>(lines_.get());
  }

 private:
  struct alignas(kCacheLine) CacheLine {
    std::byte bytes[kCacheLine];
  };

  std::unique_ptr<CacheLine[]> lines_;
  std::size_t capacity_ = 0;
};

}  // namespace ucc_safe
