// Hashes and random numbers. Ranks compare these hashes, so they cannot be std::hash, whose values
// depend on the standard library.
#pragma once

#include <cstdint>
#include <string_view>

#include "common/bytes.h"

namespace ucc_safe {

struct Key {
  std::uint64_t low = 0;
  std::uint64_t high = 0;
  void fields(auto& io) { io(low, high); }
};

// SipHash-2-4. With a secret key, it authenticates the sender.
std::uint64_t keyed_hash(Key key, std::string_view bytes);

inline std::uint64_t checksum(std::string_view bytes) { return keyed_hash({}, bytes); }

// Hashes `value` into `state`. Cheap enough for every call, but not cryptographic.
constexpr std::uint64_t mix(std::uint64_t state, std::uint64_t value) {
  state = (state + 0x9e3779b97f4a7c15) ^ value;
  state *= 0xbf58476d1ce4e5b9;
  return state ^ (state >> 29);
}

// From the kernel, so that forked ranks and seeded programs still differ.
std::uint64_t random_word();

}  // namespace ucc_safe
