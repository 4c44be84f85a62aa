// The envelope of every value that we put in a store.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "common/bytes.h"
#include "common/text.h"

namespace ucc_safe {

struct StoreEnvelope {
  static constexpr std::size_t kMaxBytes = 64 * kMiB;

  std::uint64_t nonce = 0;  // identifies one attempt to create a group
  std::uint32_t round = 0;
  int rank = 0;  // the writer's group rank
  int size = 0;
  std::string payload;

  void fields(auto& io) { io(nonce, round, rank, size, payload); }
};

std::string attempt_key(std::uint64_t nonce, const auto&... name) {
  return cat(hex(nonce), "/", name...);
}

// Adds a version, a length and a checksum.
std::string encode_envelope(const StoreEnvelope& envelope);

// Throws Malformed with the reason.
StoreEnvelope decode_envelope(std::string_view bytes);

}  // namespace ucc_safe
