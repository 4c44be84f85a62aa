// How the members of a new group find each other in a store that may hold anything.
#pragma once

#include <string>
#include <vector>

#include "bootstrap/store_client.h"

namespace ucc_safe {

struct HandshakeResult {
  std::uint64_t nonce = 0;  // fresh, and the same on all members
  std::vector<std::string> payloads;
  std::vector<std::string> keys;  // that this rank wrote, and that are useless once all have read
};

// The first rank announces a fresh nonce. Each process answers every announcement that it sees
// with a random claim of its own, and accepts only a verdict that repeats that claim, which no key
// from an earlier attempt can. Throws a BootstrapError if ranks are absent, claimed twice or
// unreadable, or disagree on the members.
HandshakeResult handshake(StoreClient& store_client, const std::string& payload);

// Where a rank writes its part of a later round, or why it has given up.
std::string round_key(std::uint64_t nonce, std::uint32_t round, int rank);

struct RoundReply {
  bool failed = false;
  Failure failure;
  std::vector<std::string> payloads;  // one rank's, or everyone's

  void fields(auto& io) { io(failed, failure, payloads); }
};

}  // namespace ucc_safe
