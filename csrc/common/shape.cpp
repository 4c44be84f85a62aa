#include "common/shape.h"

#include <utility>

#include "common/hash.h"
#include "common/text.h"

namespace ucc_safe {

Shape::Shape(std::span<const std::int64_t> sizes) {
  std::size_t kept = 0;
  for (const std::int64_t size : sizes) {
    if (size != 1) {
      std::uint32_t& slot = sizes_[std::min(kept++, sizes_.size() - 1)];
      slot = slot == 0 && std::cmp_less(size, kHashed) ? size : mix(slot, size) | kHashed;
    }
  }
  if (kept < 2 || contains(sizes, 0)) {
    sizes_ = {};
  }
}

std::uint64_t Shape::digest() const {
  std::uint64_t state = 0;
  for (const std::uint32_t size : sizes_) {
    state = mix(state, size);
  }
  return state;
}

std::string Shape::text() const {
  std::string text;
  for (const std::uint32_t size : sizes_) {
    if (size != 0) {
      text += cat(text.empty() ? " in shape " : "x",
                  size < kHashed ? cat(size) : cat("(rest #", size % 1000, ")"));
    }
  }
  return text;
}

}  // namespace ucc_safe
