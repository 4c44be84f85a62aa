// A tensor's shape, as far as ranks compare it.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>

namespace ucc_safe {

// Dimensions of size 1 do not count. A tensor with fewer than two others is flat, as is an empty
// one, and a flat tensor fits any shape.
class Shape {
 public:
  Shape() = default;
  explicit Shape(std::span<const std::int64_t> sizes);

  bool is_flat() const { return sizes_[0] == 0; }
  bool fits(const Shape& other) const { return is_flat() || other.is_flat() || *this == other; }
  bool operator==(const Shape&) const = default;

  std::uint64_t digest() const;
  std::string text() const;  // " in shape 4x6", or empty if flat

 private:
  static constexpr std::uint32_t kHashed = 1U << 31;  // marks a digest of sizes that do not fit

  std::array<std::uint32_t, 5> sizes_{};
};

}  // namespace ucc_safe
