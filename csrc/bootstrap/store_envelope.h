// The envelope of every value that we put in a store.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "common/bytes.h"

namespace ucc_safe {

struct StoreEnvelope {
  static constexpr std::size_t kMaxBytes = 64 * kMiB;

  std::uint64_t nonce = 0;  // of one attempt to make a group
  std::uint32_t round = 0;
  int rank = 0;  // of the writer, in its group
  int size = 0;
  std::string payload;

  void fields(auto& io) { io(nonce, round, rank, size, payload); }
};

// Adds a version, a length and a checksum.
std::string encode_envelope(const StoreEnvelope& record);

// Throws Malformed, saying what is wrong.
StoreEnvelope decode_envelope(std::string_view bytes);

}  // namespace ucc_safe
