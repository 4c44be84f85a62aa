// Views of raw memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <span>
#include <string_view>

namespace ucc_safe {

using Bytes = std::span<std::byte>;
using ConstBytes = std::span<const std::byte>;

inline constexpr std::size_t kKiB = std::size_t{1} << 10;
inline constexpr std::size_t kMiB = std::size_t{1} << 20;
inline constexpr std::size_t kCacheLine = 64;

// Up to `length` bytes from `offset` on; empty past the end.
template <typename Byte>
std::span<Byte> window(std::span<Byte> whole, std::size_t offset, std::size_t length) {
  offset = std::min(offset, whole.size());
  return whole.subspan(offset, std::min(length, whole.size() - offset));
}

// The ranges must be identical or disjoint.
inline void copy_bytes(std::byte* to, ConstBytes from) {
  if (!from.empty() && to != from.data()) {
    std::memcpy(to, from.data(), from.size());
  }
}

template <typename T>
ConstBytes bytes_of(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

inline ConstBytes bytes_in(std::string_view text) { return std::as_bytes(std::span(text)); }

constexpr std::size_t round_up(std::size_t value, std::size_t unit) {
  return (value + unit - 1) / unit * unit;
}

constexpr std::size_t round_down(std::size_t value, std::size_t unit) {
  return value / unit * unit;
}

}  // namespace ucc_safe
